"""BLOOM: no position embeddings. ALiBi lowers each score in proportion to its distance."""

import torch
from torch import Tensor, nn
from transformers import BloomConfig

from edgellm import ops
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.mlp import PlainMlp
from edgellm.models.layers.weighted import Linear, RowsOf, register_computed, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import check_divisor, unsupported

_CONTEXT = 8192  # four times the trained length; the config gives none


class Alibi(nn.Module):
    """A bucket for each distance, and each head's bias for each bucket."""

    buckets: Tensor
    gains: Tensor  # the bias, under the name that released bundles have for it

    def __init__(self, heads: int) -> None:
        super().__init__()
        # Heads past a power of two take every other slope of the next power.
        power = 1 << heads.bit_length() - 1
        steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
        slopes = 2 ** (torch.tensor(steps, device="cpu") * -4 / power)
        distances = torch.arange(1.0 - _CONTEXT, _CONTEXT, device="cpu").clamp(min=0)
        bias = (-slopes[:, None] * distances[-_CONTEXT:]).view(1, -1)
        register_computed(self, buckets=distances, gains=bias)


class Attention(nn.Module):
    def __init__(self, config: BloomConfig, layer: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.n_head
        size = hidden // heads
        # The checkpoint has each head's Q, K and V together.
        order = [((3 * head + part) * size, size) for part in range(3) for head in range(heads)]
        self.qkv = RowsOf("query_key_value", 3 * hidden, hidden, order, bias=True)
        self.dense = Linear(hidden, hidden, bias=True)
        self.cache = KvCache(layer, heads, size)

    def forward(self, x: Tensor, step: Step, alibi: Alibi) -> Tensor:
        qkv = ops.split(self.qkv(x), [x.shape[1]] * 3)
        return self.dense(self.cache(qkv, step, bias=(alibi.buckets, alibi.gains)))


class Block(nn.Module):
    def __init__(self, config: BloomConfig, layer: int) -> None:
        super().__init__()
        hidden, epsilon = config.hidden_size, config.layer_norm_epsilon
        self.input_layernorm = nn.LayerNorm(hidden, epsilon)
        self.self_attention = Attention(config, layer)
        self.post_attention_layernorm = nn.LayerNorm(hidden, epsilon)
        self.mlp = PlainMlp(hidden, 4 * hidden, ops.GELU_TANH, bias=True)
        self.adds_to_normed = config.apply_residual_connection_post_layernorm

    def forward(self, x: Tensor, step: Step, alibi: Alibi) -> Tensor:
        normed = self.input_layernorm(x)
        x = (normed if self.adds_to_normed else x) + self.self_attention(normed, step, alibi)
        normed = self.post_attention_layernorm(x)
        return (normed if self.adds_to_normed else x) + self.mlp(normed)


class Model(LanguageModel):
    config_class = BloomConfig
    key_prefixes = ("transformer.", "")
    table_name = "word_embeddings.weight"
    key_renames = (
        (r"\.mlp\.up\.", ".mlp.dense_h_to_4h."),
        (r"\.mlp\.down\.", ".mlp.dense_4h_to_h."),
    )

    def __init__(self, config: BloomConfig) -> None:
        super().__init__()
        hidden, epsilon = config.hidden_size, config.layer_norm_epsilon
        check_divisor("n_head", config.n_head, hidden)
        if config.slow_but_exact and config.pretraining_tp > 1:  # transformers then drops biases
            raise unsupported("slow_but_exact", True, "false")
        self.context = _CONTEXT
        tied = config.tie_word_embeddings
        self.word_embeddings, self.lm_head = table_and_head(config.vocab_size, hidden, tied)
        self.word_embeddings_layernorm = nn.LayerNorm(hidden, epsilon)
        self.alibi = Alibi(config.n_head)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(hidden, epsilon)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.word_embeddings_layernorm(self.input_embeddings(ids, step))
        x = run_layers(self.h, x, step, self.alibi)
        return self.lm_logits(self.ln_f(select(x, logit_indices)))
