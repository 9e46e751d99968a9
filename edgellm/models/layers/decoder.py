"""The pre-norm decoder stack of Llama and its relatives."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.rope import Angles, Rope
from edgellm.models.layers.weighted import RmsNorm, logits, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import refuse_options, unsupported


class Block(nn.Module):
    def __init__(self, config: Any, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(self, x: Tensor, step: Step, angles: Angles, keep: Tensor | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles, keep)
        x = select(x, keep) + attended
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(LanguageModel):
    """A family gives it the block for each layer index."""

    def __init__(self, config: Any, block: Callable[[int], nn.Module]) -> None:
        super().__init__()
        refuse_options(config, "rope_interleaved", "dual_chunk_attention_config")
        self.embed_tokens, self.lm_head = table_and_head(
            config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        self.rope = Rope(config.rope_parameters, head_size(config), config.max_position_embeddings)
        self.layers = nn.ModuleList(map(block, range(config.num_hidden_layers)))
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.vocab_size, self.context = config.vocab_size, self.rope.context

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x, angles = self.embed(ids), self.rope(step)
        # Once the last layer has stored its K and V, only the wanted tokens matter.
        for layer in self.layers:
            x = layer(x, step, angles, wanted if layer is self.layers[-1] else None)
        return self.head(x)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens(ids)

    def head(self, x: Tensor) -> Tensor:
        return logits(self.norm(x), self.embed_tokens, self.lm_head)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def kv_cache(config: Any, layer: int, window: int | None) -> KvCache:
    return KvCache(layer, config.num_key_value_heads, head_size(config), window)


def layer_window(config: Any, layer: int) -> int | None:
    """The window that the config's `layer_types` gives a layer."""
    kind = config.layer_types[layer]
    if kind == "full_attention":
        return None
    if kind != "sliding_attention" or not config.sliding_window:
        raise unsupported("layer_types", kind, "full_attention, or sliding_attention with a window")
    return config.sliding_window
