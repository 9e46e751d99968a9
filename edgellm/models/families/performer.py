"""Performer: attention as a recurrence, on random features of the queries and keys.

docs/layouts.md gives the layout.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.chunks import token_indices
from edgellm.models.layers.mlp import PreNormBlock
from edgellm.models.layers.recurrent import RecurrentCache
from edgellm.models.layers.rope import Angles, Rope, rotate_interleaved
from edgellm.models.layers.weighted import Embedding, Linear, register_computed
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

# What the reference adds to each feature of either kind, and to the keys' sum.
_SOFTMAX_FLOOR, _RELU_FLOOR, _SUM_FLOOR = 1e-4, 1e-3, 1e-6
_SINUSOID = {"rope_type": "default", "rope_theta": 1e4}


class Config(FamilyConfig, frozen=True, kw_only=True):
    num_tokens: Size
    max_seq_len: Size
    dim: Size
    depth: Layers
    heads: Size
    dim_head: Size = 64
    causal: bool = False
    ff_mult: Size = 4
    nb_features: Size | None = None
    generalized_attention: bool = False
    tie_embed: bool = False
    rotary_position_emb: bool = True
    qkv_bias: bool = False
    attn_out_bias: bool = False


class Attention(nn.Module):
    projection_matrix: Tensor
    no_decay: Tensor

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.heads, self.size = heads, size = config.heads, config.dim_head
        features = config.nb_features or int(size * math.log(size))
        parts = dict.fromkeys(["to_q", "to_k", "to_v"], heads * size)
        self.qkv = Linear(config.dim, parts, bias=config.qkv_bias)
        self.to_out = Linear(heads * size, config.dim, bias=config.attn_out_bias)
        self.register_buffer("projection_matrix", torch.empty(features, size))
        register_computed(self, no_decay=torch.zeros(heads, 1, device="cpu"))
        softmax = not config.generalized_attention
        self.peaks = RecurrentCache(f"peaks.{layer}", 1, heads) if softmax else None
        # A value of 1 follows each head's, and its output is the total of the weights.
        self.sums = RecurrentCache(f"scan.{layer}", heads * (size + 1), features + 1)

    def forward(self, x: Tensor, step: Step, angles: Angles | None) -> Tensor:
        q, k, v = self.qkv.split(x)
        if angles:
            q, k = (rotate_interleaved(part, angles, self.size) for part in (q, k))
        q, k, v = (part.unflatten(1, (self.heads, -1)) for part in (q, k, v))
        q, k, floor, key_scale = self._features(q * self.size**-0.25, k * self.size**-0.25, step)
        # A key's floor is one more feature, so the keys' scale can change after they are summed.
        one, total = torch.ones_like(v[:, :, :1]), q.sum(2, keepdim=True)
        b, c = torch.cat([k, one], dim=2), torch.cat([q * key_scale, total * floor], dim=2)
        operands = (self.no_decay, b.flatten(1), c.flatten(1), None, None, None, None, 0.0, 0.0)
        y = self.sums(ops.selective_scan, torch.cat([v, one], dim=2).flatten(1), step, *operands)
        y = y.unflatten(1, (self.heads, -1))
        epsilon = _SUM_FLOOR * (math.sqrt(k.shape[2]) if self.peaks else 1)
        return self.to_out((y[:, :, :-1] / (y[:, :, -1:] + total * epsilon)).flatten(1))

    def _features(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor, float, Any]:
        """The queries' features, the keys' raw features, and the keys' floor and scale."""
        queries, keys = (part @ self.projection_matrix.T for part in (q, k))
        if self.peaks is None:
            return queries.relu() + _RELU_FLOOR, keys.relu(), _RELU_FLOOR, 1.0
        queries = queries - (q * q).sum(2, keepdim=True) / 2 - queries.amax(2, keepdim=True)
        # The reference scales keys by the largest projection of all, up to the chunk's last token.
        peaks = self.peaks(ops.running_max, keys.amax(2), step)
        last = (token_indices(k) + step.lengths - 1 - step.positions).clamp(max=k.shape[0] - 1)
        scale = (-peaks.index_select(0, last)).exp()[:, :, None]
        keys = (keys - (k * k).sum(2, keepdim=True) / 2).exp()
        return queries.exp() + _SOFTMAX_FLOOR, keys, _SOFTMAX_FLOOR, scale


class Model(LanguageModel):
    config_class = Config
    table_name, head_name = "token_emb.weight", "to_out.weight"
    unused_keys = r"(layer_)?pos_emb\.emb|performer\.proj_updater\..*"
    key_renames = (
        (r"^pos_emb\.", "pos_emb.emb."),
        (r"\.projection_matrix", ".fast_attention.projection_matrix"),
        (r"\.attention_norm\.", ".0.norm."),
        (r"\.attention\.", ".0.fn."),
        (r"\.mlp_norm\.", ".1.norm."),
        (r"\.mlp\.up\.", ".1.fn.fn.w1."),
        (r"\.mlp\.down\.", ".1.fn.fn.w2."),
        (r"^layers\.", "performer.net.layers."),
    )

    def __init__(self, config: Config) -> None:
        super().__init__()
        if not config.causal:
            raise unsupported("causal", False, "true")
        self.context = config.max_seq_len
        self.chunk_dependent = not config.generalized_attention
        rotary = config.rotary_position_emb
        self.token_emb = Embedding(config.num_tokens, config.dim, sensitive=config.tie_embed)
        self.pos_emb = None if rotary else Embedding(self.context, config.dim, sensitive=True)
        if rotary:
            self.waves = Rope(_SINUSOID, config.dim, self.context)  # sinusoidal positions
            self.rope = Rope(_SINUSOID, config.dim_head, self.context)
        sizes = (config.dim, config.dim * config.ff_mult)
        blocks = (PreNormBlock(Attention(config, i), *sizes) for i in range(config.depth))
        self.layers = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(config.dim)
        head = Linear(config.dim, self.vocab_size, bias=True, sensitive=True)
        self.to_out = None if config.tie_embed else head

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        if self.pos_emb:
            x, angles = x + self.pos_emb(step.positions), None
        else:
            x, angles = x + torch.cat(self.waves(step)[::-1], 1), self.rope(step)
        x = run_layers(self.layers, x, step, angles)
        return self.lm_logits(self.norm(select(x, logit_indices)))
