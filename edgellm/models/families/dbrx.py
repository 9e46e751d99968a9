"""DBRX: LayerNorm, clipped Q, K and V, and all the experts' matrices in three flat tensors."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from transformers import DbrxConfig
from transformers.models.dbrx.configuration_dbrx import DbrxAttentionConfig, DbrxFFNConfig

from edgellm import ops
from edgellm.models.config import required
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.experts import ExpertMatrix, Experts, Router
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.rope import Angles, Rope
from edgellm.models.layers.weighted import Linear, Piece, table_and_head
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import check_divisor, unsupported

_DEFAULT_THETA = 10_000


class FlatMatrix(ExpertMatrix):
    """Each tensor is [experts * inner, hidden], so the down projections are transposed."""

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        parent = path.rpartition(".")[0]
        rows, inputs = self.outputs, self.weight.shape[1]
        padded = partial(Piece, rows=rows, padding=self.padding)

        def piece(expert: int, part: str) -> Piece:
            if part == "down_proj":
                within = (slice(expert * inputs, (expert + 1) * inputs),)
                shape = (self.count * inputs, rows)
                return padded(f"{parent}.mlp.w2", shape, within=within, transposed=True)
            name = f"{parent}.mlp.{'w1' if part == 'gate_proj' else 'v1'}"
            return padded(name, (self.count * rows, inputs), first=expert * rows)

        yield [piece(expert, part) for expert in range(self.count) for part in self.parts]


class Attention(nn.Module):
    def __init__(self, config: DbrxConfig, layer: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        options = cast(DbrxAttentionConfig, config.attn_config)
        self.cache = KvCache(layer, options.kv_n_heads, hidden // heads)
        kv = self.cache.heads * self.cache.head_size
        self.widths = (self.cache.query_width(heads), kv, kv)
        self.Wqkv, self.out_proj = Linear(hidden, sum(self.widths)), Linear(hidden, hidden)
        self.clip = options.clip_qkv

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: Indices) -> Tensor:
        x = self.Wqkv(x)
        q, k, v = ops.split(x if self.clip is None else x.clamp(-self.clip, self.clip), self.widths)
        self.cache.store(k, v, step, angles)
        q, step = select(q, logit_indices), step.select(logit_indices)
        return self.out_proj(self.cache.attend(q, step, angles.select(logit_indices)))


class Block(nn.Module):
    def __init__(self, config: DbrxConfig, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        ffn = cast(DbrxFFNConfig, config.ffn_config)
        self.norm_1 = nn.LayerNorm(hidden, bias=False)
        self.attn = Attention(config, layer)
        self.norm_2 = nn.LayerNorm(hidden, bias=False)
        self.router = Router(hidden, ffn.moe_num_experts, ffn.moe_top_k, renormalize=False)
        self.power = ffn.moe_normalize_expert_weights
        if self.power is not None and not 0 < self.power < float("inf"):
            choices = "a positive power or null"
            raise unsupported("moe_normalize_expert_weights", self.power, choices)
        function = required(ffn.ffn_act_fn)
        for option in sorted(function.keys() - {"name"}):
            raise unsupported(f"ffn_act_fn's {option}", function[option])
        kind = activation(ffn, "ffn_act_fn", function.get("name", "silu"))
        self.experts = Experts(ffn.moe_num_experts, hidden, ffn.ffn_hidden_size, kind, FlatMatrix)

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: Indices) -> Tensor:
        x = select(x, logit_indices) + self.attn(self.norm_1(x), step, angles, logit_indices)
        normed = self.norm_2(x)
        expert_ids, weights = self.router(normed)
        if self.power is not None:
            weights = weights / (weights**self.power).sum(1, keepdim=True) ** (1 / self.power)
        return x + self.experts(normed, expert_ids, weights)


class Model(LanguageModel):
    config_class = DbrxConfig
    key_prefixes = ("transformer.", "")
    table_name = "wte.weight"
    key_renames = (
        (r"\.(norm_1|attn|norm_2)\.", r".norm_attn_norm.\1."),
        (r"\.router\.", ".ffn.router.layer."),
        (r"\.experts\.", ".ffn.experts."),
    )

    def __init__(self, config: DbrxConfig) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        check_divisor("n_heads", heads, hidden)
        rope: dict[str, Any] = dict(required(config.rope_parameters))
        # The published theta is in `attn_config`, where transformers passes over it.
        if rope["rope_theta"] == _DEFAULT_THETA:
            rope["rope_theta"] = getattr(config.attn_config, "rope_theta", _DEFAULT_THETA)
        self.wte, self.lm_head = table_and_head(config.vocab_size, hidden, tied=False)
        self.rope = Rope(rope, hidden // heads, config.max_position_embeddings)
        self.blocks = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm_f = nn.LayerNorm(hidden, bias=False)
        self.context = self.rope.context

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        angles = self.rope(step)
        for block in self.blocks:
            x = block(x, step, angles, logit_indices if block is self.blocks[-1] else None)
        return self.lm_logits(self.norm_f(x))
