"""Gemma 4's text models: per-layer embeddings, shared KV, wider heads in full layers, experts."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from transformers import Gemma4TextConfig

from edgellm import ops
from edgellm.models.config import required
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.decoder import layer_cache
from edgellm.models.layers.experts import Experts, Router
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.sandwich import SandwichBlock, SandwichDecoder
from edgellm.models.layers.weighted import Embedding, Linear, RmsNorm, parameter
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import unsupported


class SharingAttention(nn.Module):
    """Reads an earlier layer's cache, so it projects only queries."""

    def __init__(self, config: Gemma4TextConfig, cache: KvCache) -> None:
        super().__init__()
        width = config.num_attention_heads * cache.head_size
        self.q_proj = Linear(config.hidden_size, width, bias=config.attention_bias)
        self.q_norm = RmsNorm(cache.head_size, config.rms_norm_eps)
        self.o_proj = Linear(width, config.hidden_size, bias=config.attention_bias)
        self.cache = cache

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: None) -> Tensor:
        return self.o_proj(self.cache.attend(self.q_norm(self.q_proj(x)), step, angles))


class Attention(nn.Module):
    def __init__(self, config: Gemma4TextConfig, cache: KvCache) -> None:
        super().__init__()
        size, epsilon = cache.head_size, config.rms_norm_eps
        q, kv = cache.query_width(config.num_attention_heads), cache.heads * size
        parts = {"q_proj": q, "k_proj": kv}
        # Without a projection for it, V is K: before the rotation, and through another norm.
        if cache.window or not config.attention_k_eq_v:
            parts["v_proj"] = kv
        self.qkv_proj = Linear(config.hidden_size, parts, bias=config.attention_bias)
        self.q_norm, self.k_norm = RmsNorm(size, epsilon), RmsNorm(size, epsilon)
        self.v_norm = RmsNorm(size, epsilon, learned=False)
        self.o_proj = Linear(q, config.hidden_size, bias=config.attention_bias)
        self.cache = cache

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: Indices) -> Tensor:
        q, *kv = self.qkv_proj.split(x)
        self.cache.store(self.k_norm(kv[0]), self.v_norm(kv[-1]), step, angles)
        q = self.q_norm(select(q, logit_indices))
        step, angles = step.select(logit_indices), angles.select(logit_indices)
        return self.o_proj(self.cache.attend(q, step, angles))


class Block(SandwichBlock):
    layer_scalar: Tensor

    def __init__(self, config: Gemma4TextConfig, attention: nn.Module, inner: int) -> None:
        hidden = config.hidden_size
        kind = activation(config, "hidden_activation")
        super().__init__(config, RmsNorm, attention, GatedMlp(hidden, inner, kind))
        self.register_buffer("layer_scalar", torch.empty(1))
        if width := config.hidden_size_per_layer_input:
            self.activation = kind
            self.per_layer_input_gate = Linear(hidden, width)
            self.per_layer_projection = Linear(width, hidden)
            self.post_per_layer_input_norm = RmsNorm(hidden, config.rms_norm_eps)

    def forward(
        self,
        x: Tensor,
        step: Step,
        angles: Angles,
        logit_indices: Indices,
        per_layer_input: Tensor | None = None,
    ) -> Tensor:
        x = super().forward(x, step, angles, logit_indices)
        if per_layer_input is not None:
            gated = ops.activation(self.per_layer_input_gate(x), self.activation) * per_layer_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar


class ScaledRouter(nn.Module):
    def __init__(self, config: Gemma4TextConfig) -> None:
        super().__init__()
        count = required(config.num_experts)
        self.proj = Router(config.hidden_size, count, required(config.top_k_experts))
        self.scale = parameter(config.hidden_size)
        self.per_expert_scale = parameter(count)
        self.epsilon = config.rms_norm_eps

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.scale * len(self.scale) ** -0.5
        expert_ids, routing_weights = self.proj(ops.rms_norm(x, weight, self.epsilon))
        # Plain indexing would export as GatherND, which a CUDA graph cannot hold.
        scales = self.per_expert_scale.index_select(0, expert_ids.flatten())
        return expert_ids, routing_weights * scales.view_as(expert_ids)


class SparseBlock(Block):
    """Experts beside the dense MLP, with separate norms for each branch."""

    def __init__(self, config: Gemma4TextConfig, attention: nn.Module, inner: int) -> None:
        super().__init__(config, attention, inner)
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        count, width = required(config.num_experts), required(config.moe_intermediate_size)
        self.post_feedforward_layernorm_1 = RmsNorm(hidden, epsilon)
        self.router = ScaledRouter(config)
        self.pre_feedforward_layernorm_2 = RmsNorm(hidden, epsilon)
        self.experts = Experts(count, hidden, width, activation(config, "hidden_activation"))
        self.post_feedforward_layernorm_2 = RmsNorm(hidden, epsilon)

    def feed_forward(self, x: Tensor) -> Tensor:
        dense = self.post_feedforward_layernorm_1(super().feed_forward(x))
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
        return dense + self.post_feedforward_layernorm_2(sparse)


class Model(SandwichDecoder):
    config_class = Gemma4TextConfig
    towers = (
        ("vision", r"model\.(vision_tower|embed_vision)\..*"),
        ("audio", r"model\.(audio_tower|embed_audio)\..*"),
    )
    # "vision" makes only image tokens bidirectional, and there are none.
    harmless_options = (("use_bidirectional_attention", "vision"),)
    per_layer_options = ("head_dim", "num_key_value_heads")

    def __init__(self, config: Gemma4TextConfig) -> None:
        _check(config)
        layers = config.num_hidden_layers
        self.layer_types = required(config.layer_types)
        self.last_writer = layers - config.num_kv_shared_layers - 1
        self.latest_caches: dict[str, KvCache] = {}  # by layer type
        by_type = cast(Mapping[str, Gemma4TextConfig], config.per_layer_config)
        super().__init__(config, lambda kind: by_type[kind].head_dim)
        # Some checkpoints keep K and V tensors that the sharing layers never read.
        sharing = "|".join(map(str, range(self.last_writer + 1, layers)))
        self.unused_keys = rf".*\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*"

        self.per_layer_width = width = config.hidden_size_per_layer_input
        if width:
            hidden = config.hidden_size
            rows = config.vocab_size_per_layer_input
            self.embed_tokens_per_layer = Embedding(rows, layers * width)
            self.embed_tokens_per_layer.on_host = True
            self.per_layer_model_projection = Linear(hidden, layers * width, sensitive=True)
            self.per_layer_projection_norm = RmsNorm(width, config.rms_norm_eps)

    def block(self, config: Gemma4TextConfig, layer: int) -> Block:
        make_block = SparseBlock if config.enable_moe_block else Block
        kind = self.layer_types[layer]
        if layer <= self.last_writer:
            cache = self.latest_caches[kind] = layer_cache(config.per_layer_config[layer], layer)
            cache.scale = 1.0
            return make_block(config, Attention(config, cache), config.intermediate_size)
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp else 1)
        return make_block(config, SharingAttention(config, self.latest_caches[kind]), inner)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        by_type = {kind: rope(step) for kind, rope in required(self.ropes).items()}
        inputs = self._per_layer_inputs(ids, x)
        width = self.per_layer_width
        for index, (layer, kind) in enumerate(zip(self.layers, self.layer_types, strict=True)):
            # After the last write to a cache, only the tokens that get logits matter.
            rows = logit_indices if index == self.last_writer else None
            layer_input = None
            if inputs is not None:
                inputs = select(inputs, rows)
                layer_input = ops.columns(inputs, index * width, (index + 1) * width)
            x = layer(x, step, by_type[kind], rows, layer_input)
            step = step.select(rows)
            by_type = {kind: angles.select(rows) for kind, angles in by_type.items()}
        return self.head(x)

    def _per_layer_inputs(self, ids: Tensor, x: Tensor) -> Tensor | None:
        """[tokens, layers * width]: a row of the table, mixed with a projection of `x`."""
        if not self.per_layer_width:
            return None
        projected = self.per_layer_model_projection(x / self.embedding_scale)
        rows = self.embed_tokens_per_layer(ids) * self.per_layer_width**0.5
        return (self.per_layer_projection_norm(projected) + rows) * 0.5**0.5


def _check(config: Gemma4TextConfig) -> None:
    types = required(config.layer_types)
    writers = types[: max(0, config.num_hidden_layers - config.num_kv_shared_layers)]
    if config.num_kv_shared_layers < 0 or set(writers) != set(types):
        choices = "counts that leave an earlier layer of each type to share"
        raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers, choices)
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < config.vocab_size:
        rows = config.vocab_size_per_layer_input
        raise unsupported("vocab_size_per_layer_input", rows, f"{config.vocab_size} or more")
