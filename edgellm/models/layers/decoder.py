"""The pre-norm decoder stack of Llama and its relatives."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from edgellm.models.config import required
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache, SelfAttention
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.layers.rope import Angles, Rope, Ropes
from edgellm.models.layers.weighted import RmsNorm, table_and_head
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import refuse_options, unsupported


class DecoderConfig(Protocol):
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope_parameters: Any  # RoPE's options, or those of each layer type

    # Read-only, since the config classes differ in how they declare these.
    @property
    def layer_types(self) -> list[str] | None: ...
    @property
    def num_key_value_heads(self) -> int | None: ...
    @property
    def sliding_window(self) -> int | None: ...


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: Indices) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles, logit_indices)
        x = select(x, logit_indices) + attended
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(LanguageModel):
    """A family gives it `block`, and `ropes` if its layer types differ in their RoPE."""

    block: Callable[..., nn.Module]  # makes a layer from the config and its index
    norm_class = RmsNorm

    def __init__(self, config: DecoderConfig, ropes: Ropes | None = None) -> None:
        super().__init__()
        sizes = (config.vocab_size, config.hidden_size)
        self.embed_tokens, self.lm_head = table_and_head(*sizes, config.tie_word_embeddings)
        self.context = config.max_position_embeddings
        self.ropes = ropes
        if ropes is None:
            refuse_options(config, "rope_interleaved", "dual_chunk_attention_config")
            self.rope = Rope(config.rope_parameters, head_size(config), self.context)
            self.context = self.rope.context
        self.layers = nn.ModuleList(self.block(config, i) for i in range(config.num_hidden_layers))
        self.norm = self.norm_class(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        by_layer = self.ropes(step) if self.ropes else [self.rope(step)] * len(self.layers)
        # Once the last layer has stored its K and V, only the tokens that get logits matter.
        for layer, angles in zip(self.layers, by_layer, strict=True):
            x = layer(x, step, angles, logit_indices if layer is self.layers[-1] else None)
        return self.head(x)

    def head(self, x: Tensor) -> Tensor:
        return self.lm_logits(self.norm(x))


def head_size(config: DecoderConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def kv_cache(config: DecoderConfig, layer: int, window: int | None = None) -> KvCache:
    return KvCache(layer, required(config.num_key_value_heads), head_size(config), window)


def self_attention(
    config: DecoderConfig, cache: KvCache, bias: bool = False, norm: type[RmsNorm] | None = None
) -> SelfAttention:
    """`bias` is for all four projections, and `norm` for each Q and K head."""
    head_norm = partial(norm, epsilon=config.rms_norm_eps) if norm else nn.Identity
    sizes = (config.hidden_size, config.num_attention_heads)
    return SelfAttention(*sizes, cache, qkv_bias=bias, output_bias=bias, head_norm=head_norm)


def gated_mlp(config: DecoderConfig, inner: int, bias: bool = False) -> GatedMlp:
    return GatedMlp(config.hidden_size, inner, activation(config, "hidden_act"), bias=bias)


def partial_ropes(config: DecoderConfig, layer_types: list[str] | None = None) -> Ropes:
    """A RoPE for each layer type, which may rotate only part of each head."""
    return Ropes(layer_types or required(config.layer_types), partial(_partial_rope, config))


def _partial_rope(config: DecoderConfig, layer_type: str) -> Rope:
    options = dict(config.rope_parameters[layer_type])
    if options["rope_type"] in {"dynamic", "proportional"}:
        raise unsupported("rope_type", options["rope_type"], "default, linear, llama3, yarn")
    rotated = int(head_size(config) * options.pop("partial_rotary_factor", 1))
    return Rope(options, rotated, config.max_position_embeddings)


def layer_cache(config: DecoderConfig, layer: int) -> KvCache:
    """With the window that `layer_types` gives the layer."""
    kind = required(config.layer_types)[layer]
    if kind == "full_attention":
        return kv_cache(config, layer)
    if kind != "sliding_attention" or not config.sliding_window:
        raise unsupported("layer_types", kind, "full_attention, or sliding_attention with a window")
    return kv_cache(config, layer, config.sliding_window)
