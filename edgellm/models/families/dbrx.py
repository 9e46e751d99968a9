"""DBRX: LayerNorm, clipped Q, K and V, and all the experts' matrices in three flat tensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import DbrxConfig

from edgellm import ops
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.experts import ExpertMatrix, Experts, Router
from edgellm.models.layers.mlp import kernel_activation
from edgellm.models.layers.rope import Angles, Rope
from edgellm.models.layers.weighted import Linear, Piece, logits, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_DEFAULT_THETA = 10_000


class FlatMatrix(ExpertMatrix):
    """Each tensor is [experts * inner, hidden], so the down projections are transposed."""

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        parent, rows, inputs = path.rpartition(".")[0], self.outputs, self.weight.shape[1]

        def piece(expert: int, part: str) -> Piece:
            if part == "down_proj":
                shape, own = (
                    (self.count * inputs, rows),
                    slice(expert * inputs, (expert + 1) * inputs),
                )
                return Piece(
                    f"{parent}.mlp.w2", shape, rows, (own,), transposed=True, padding=self.padding
                )
            name = f"{parent}.mlp.{'w1' if part == 'gate_proj' else 'v1'}"
            return Piece(
                name, (self.count * rows, inputs), rows, first=expert * rows, padding=self.padding
            )

        yield [piece(expert, part) for expert in range(self.count) for part in self.parts]


class Attention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        hidden = config.d_model
        self.cache = KvCache(layer, config.attn_config.kv_n_heads, hidden // config.n_heads)
        kv = self.cache.heads * self.cache.head_size
        self.widths = (self.cache.query_width(config.n_heads), kv, kv)
        self.Wqkv, self.out_proj = Linear(hidden, sum(self.widths)), Linear(hidden, hidden)
        self.clip = config.attn_config.clip_qkv

    def forward(self, x: Tensor, step: Step, angles: Angles, keep: Tensor | None) -> Tensor:
        x = self.Wqkv(x)
        q, k, v = ops.split(x if self.clip is None else x.clamp(-self.clip, self.clip), self.widths)
        self.cache.store(k, v, step, angles)
        scale = self.cache.head_size**-0.5
        y = self.cache.attend(select(q, keep), step.select(keep), scale, angles.select(keep))
        return self.out_proj(y)


class Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        hidden, ffn = config.d_model, config.ffn_config
        self.norm_1 = nn.LayerNorm(hidden, bias=False)
        self.attn = Attention(config, layer)
        self.norm_2 = nn.LayerNorm(hidden, bias=False)
        self.router = Router(hidden, ffn.moe_num_experts, ffn.moe_top_k, renormalize=False)
        self.power = ffn.moe_normalize_expert_weights
        if self.power is not None and not 0 < self.power < float("inf"):
            raise unsupported(
                "moe_normalize_expert_weights", self.power, "a positive power or null"
            )
        for option in sorted(ffn.ffn_act_fn.keys() - {"name"}):
            raise unsupported(f"ffn_act_fn's {option}", ffn.ffn_act_fn[option])
        kind = kernel_activation("ffn_act_fn", ffn.ffn_act_fn.get("name", "silu"))
        self.experts = Experts(ffn.moe_num_experts, hidden, ffn.ffn_hidden_size, kind, FlatMatrix)

    def forward(self, x: Tensor, step: Step, angles: Angles, keep: Tensor | None) -> Tensor:
        x = select(x, keep) + self.attn(self.norm_1(x), step, angles, keep)
        normed = self.norm_2(x)
        chosen, shares = self.router(normed)
        if self.power is not None:
            shares = shares / (shares**self.power).sum(1, keepdim=True) ** (1 / self.power)
        return x + self.experts(normed, chosen, shares)


class Model(LanguageModel):
    config_class = DbrxConfig
    key_prefixes = ("transformer.", "")
    table_name = "wte.weight"
    key_renames = (
        (r"\.(norm_1|attn|norm_2)\.", r".norm_attn_norm.\1."),
        (r"\.router\.", ".ffn.router.layer."),
        (r"\.experts\.", ".ffn.experts."),
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        if config.d_model % config.n_heads:
            raise unsupported("n_heads", config.n_heads, f"divisors of {config.d_model}")
        self.wte, self.lm_head = table_and_head(config.vocab_size, config.d_model, tied=False)
        self.rope = Rope(_rope(config), config.d_model // config.n_heads, config.max_seq_len)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.norm_f = nn.LayerNorm(config.d_model, bias=False)
        self.vocab_size, self.context = config.vocab_size, self.rope.context

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x, angles = self.wte(ids), self.rope(step)
        for block in self.blocks:
            x = block(x, step, angles, wanted if block is self.blocks[-1] else None)
        return logits(self.norm_f(x), self.wte, self.lm_head)


def _rope(config: Any) -> dict[str, Any]:
    """The published theta is in `attn_config`, where transformers passes over it."""
    parameters = dict(config.rope_parameters)
    if parameters["rope_theta"] == _DEFAULT_THETA:
        parameters["rope_theta"] = getattr(config.attn_config, "rope_theta", _DEFAULT_THETA)
    return parameters
