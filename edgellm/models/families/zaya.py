"""ZAYA1: attention below the hidden size, on convolved Q and K and on values half a token late."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import ZayaConfig

from edgellm import ops
from edgellm.errors import EdgellmError
from edgellm.models.config import required
from edgellm.models.layers.decoder import Decoder, kv_cache, partial_ropes
from edgellm.models.layers.experts import Experts
from edgellm.models.layers.heads import Dense
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.recurrent import Delay, RecurrentCache
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import Linear, RmsNorm, parameter
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_TINY = 1e-30  # in place of a norm's epsilon, so that a head's length is exactly sqrt(size)


class Taps(nn.Module):
    def __init__(self, channels: int, inputs: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(channels, inputs, width), parameter(channels)


class Projection(nn.Module):
    """Compressed convolutional attention's Q, K and V."""

    def __init__(self, config: ZayaConfig, layer: int) -> None:
        super().__init__()
        self.size, self.kv_heads = config.head_dim, config.num_key_value_heads
        q, kv = config.num_attention_heads * self.size, self.kv_heads * self.size
        parts = {"q_proj": q, "k_proj": kv, "v_proj_current": kv // 2, "v_proj_delayed": kv // 2}
        self.in_proj = Linear(config.hidden_size, parts)
        self.conv_qk_depthwise = Taps(q + kv, 1, config.cca_time0)
        self.conv_qk_grouped = Taps(q + kv, self.size, config.cca_time1)
        self.history = RecurrentCache(f"inputs.{layer}", config.cca_time0 - 1, q + kv)
        self.earlier = nn.ModuleList(
            Delay(f"convolved.{layer}.{back}", q + kv, back)
            for back in range(config.cca_time1 - 1, 0, -1)
        )
        self.delay = Delay(f"delayed.{layer}", kv // 2, 1)

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        q_width, k_width, *halves = self.in_proj.parts.values()
        qk, current, delayed = ops.split(self.in_proj(x), [q_width + k_width, *halves])
        groups = (self.kv_heads, -1, self.size)
        q, k = (part.unflatten(1, groups) for part in ops.split(qk, [q_width, k_width]))
        means = (q + k) / 2
        q, k = ops.split(self._convolved(qk, step), [q_width, k_width])
        v = torch.cat([current, self.delay(delayed, step)], dim=1)
        return q + means.flatten(1), k + means.mean(2).flatten(1), v

    def _convolved(self, qk: Tensor, step: Step) -> Tensor:
        first, second = self.conv_qk_depthwise, self.conv_qk_grouped
        y = self.history(ops.causal_conv, qk, step, first.weight.flatten(1).T, None, 0)
        # Zeros are padded only once, so before token 0 the second sees the first's bias.
        window = torch.stack([*(delay(y, step) for delay in self.earlier), y], dim=2)
        window = (window + first.bias[:, None]).unflatten(1, (-1, self.size)).flatten(2)
        by_head = second.weight.flatten(1).unflatten(0, (-1, self.size))
        y = window.transpose(0, 1).bmm(by_head.transpose(1, 2))
        return y.transpose(0, 1).flatten(1) + second.bias


class Attention(nn.Module):
    def __init__(self, config: ZayaConfig, layer: int) -> None:
        super().__init__()
        sliding = required(config.layer_types)[layer] == "hybrid_sliding"
        self.cache = kv_cache(config, layer, config.sliding_window if sliding else None)
        self.qkv_proj = Projection(config, layer)
        self.unit = RmsNorm(config.head_dim, _TINY, learned=False)
        self.temp = parameter(config.num_key_value_heads)
        self.o_proj = Linear(self.cache.query_width(config.num_attention_heads), config.hidden_size)

    def forward(self, x: Tensor, step: Step, angles: Angles) -> Tensor:
        q, k, v = self.qkv_proj(x, step)
        k = self.unit(k).unflatten(1, (len(self.temp), -1)) * self.temp[:, None]
        self.cache.store(k.flatten(1), v, step, angles)
        return self.o_proj(self.cache.attend(self.unit(q), step, angles))


class Router(nn.Module):
    """Its last class is "no expert"."""

    balancing_biases: Tensor

    def __init__(self, config: ZayaConfig, layer: int) -> None:
        super().__init__()
        width, self.count = config.router_hidden_size, config.num_experts
        self.down_proj = Dense(config.hidden_size, width)
        self.router_states_scale = parameter(width) if layer else None
        self.norm = RmsNorm(width, config.rms_norm_eps)
        self.fc1, self.fc2 = Dense(width, width), Dense(width, width)
        self.out_weight = parameter(self.count + 1, width)
        self.register_buffer("balancing_biases", torch.empty(self.count + 1))

    def forward(self, x: Tensor, router_states: list[Tensor]) -> tuple[Tensor, Tensor]:
        """`router_states` carries the router's state from one layer to the next."""
        x = self.down_proj(x)
        if self.router_states_scale is not None:
            x = x + router_states.pop() * self.router_states_scale
        router_states.append(x)
        x = ops.activation(self.fc2(ops.activation(self.fc1(self.norm(x)), ops.GELU)), ops.GELU)
        probabilities = ops.linear(x, self.out_weight, None).softmax(1)
        expert_ids = (probabilities + self.balancing_biases).topk(1)[1]
        is_expert = (self.count - expert_ids).clamp(max=1)
        return expert_ids * is_expert, probabilities.gather(1, expert_ids) * is_expert


class ScaledResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden_states_scale, self.hidden_states_bias = parameter(width), parameter(width)
        self.residual_scale, self.residual_bias = parameter(width), parameter(width)

    def forward(self, residual: Tensor, y: Tensor) -> Tensor:
        y = (y + self.hidden_states_bias) * self.hidden_states_scale
        return y + (residual + self.residual_bias) * self.residual_scale


class Block(nn.Module):
    def __init__(self, config: ZayaConfig, layer: int) -> None:
        super().__init__()
        hidden, kind = config.hidden_size, activation(config, "hidden_act")
        self.input_layernorm = RmsNorm(hidden, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_residual_scale = ScaledResidual(hidden)
        self.post_attention_layernorm = RmsNorm(hidden, config.rms_norm_eps)
        self.gate = Router(config, layer)
        self.post_mlp_residual_scale = ScaledResidual(hidden)
        self.experts = Experts(config.num_experts, hidden, config.moe_intermediate_size, kind)

    def forward(self, x: Tensor, step: Step, angles: Angles, router_states: list[Tensor]) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles)
        x = self.post_attention_residual_scale(x, attended)
        normed = self.post_attention_layernorm(x)
        y = self.experts(normed, *self.gate(normed, router_states))
        return self.post_mlp_residual_scale(x, y)


class Model(Decoder):
    config_class = ZayaConfig
    block = Block
    refused_options = ("attention_bias", "lm_head_bias")
    key_renames = (
        (r"\.temp$", ".qk_norm.temp"),
        (r"\.gate\.out_weight", ".gate.router_mlp.out_proj.weight"),
        (r"\.gate\.(norm|fc1|fc2)\.", r".gate.router_mlp.\1."),
        (r"\.(gate|experts)\.", r".mlp.\1."),
    )

    @classmethod
    def prepared(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if "zaya_mlp_expansion" in settings or "zaya_layers" in settings:
            raise EdgellmError(
                "config.json has ZAYA1's first schema (zaya_mlp_expansion), which edgellm lacks. "
                "Use a revision of the checkpoint that is in the transformers format."
            )
        return settings

    def __init__(self, config: ZayaConfig) -> None:
        if config.cca_time0 < 2:
            raise unsupported("cca_time0", config.cca_time0, "2 or more")
        super().__init__(config, partial_ropes(config))
        self.input_hidden_states_scale = parameter(config.hidden_size)
        self.input_hidden_states_bias = parameter(config.hidden_size)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        x = (x + self.input_hidden_states_bias) * self.input_hidden_states_scale
        router_states: list[Tensor] = []
        for layer, angles in zip(self.layers, required(self.ropes)(step), strict=True):
            x = layer(x, step, angles, router_states)
        return self.head(select(x, logit_indices))
