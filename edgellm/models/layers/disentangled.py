"""The DeBERTas' attention, in which content also meets relative positions."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DebertaConfig, DebertaV2Config

from edgellm.models.layers.encoder import BERT_NAMES, Encoder, EncoderAttention, Sizes
from edgellm.models.layers.weighted import Derived, Linear, Piece, register_computed
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported

Config = DebertaConfig | DebertaV2Config
Projection = tuple[str, bool]  # its name in the checkpoint, and whether it has a bias
_NAMES = BERT_NAMES | {
    "project": "embeddings.embed_proj",
    "cls.predictions.transform.dense": "lm_predictions.lm_head.dense",
    "cls.predictions.transform.LayerNorm": "lm_predictions.lm_head.LayerNorm",
    "cls.predictions.bias": "lm_predictions.lm_head.bias",
}
_TABLE, _NORM = "encoder.rel_embeddings.weight", "encoder.LayerNorm"


class Projected(Derived):
    """The table of relative positions after one layer's projection, [heads, size, buckets].

    No input changes it, so it is computed once, with the attention's scale in it.
    """

    def __init__(self, config: Config, name: str, rows: int, scale: float, *, bias: bool) -> None:
        norms = getattr(config, "norm_rel_ebd", "none") if config.model_type != "deberta" else ""
        normed = "layer_norm" in norms.lower()
        hidden, self.heads = config.hidden_size, config.num_attention_heads
        sources: dict[str, tuple[int, ...]] = {_TABLE: (rows, hidden)}
        sources[f"{name}.weight"] = (hidden, hidden)
        vectors = [f"{name}.bias"] * bias + [f"{_NORM}.weight", f"{_NORM}.bias"] * normed
        sources |= dict.fromkeys(vectors, (hidden,))
        super().__init__(sources, self.heads, hidden // self.heads, rows)
        self.name, self.scale, self.epsilon = name, scale, config.layer_norm_eps
        self.borrowed = () if ".pos_" in name else (f"{name}.weight", f"{name}.bias")

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        yield [Piece(name, shape, shape[0]) for name, shape in self.sources.items()]

    def derive(self, sources: dict[str, Tensor]) -> Tensor:
        table = sources[_TABLE]
        if (weight := sources.get(f"{_NORM}.weight")) is not None:
            bias = sources[f"{_NORM}.bias"]
            table = functional.layer_norm(table, weight.shape, weight, bias, self.epsilon)
        projection = sources[f"{self.name}.weight"], sources.get(f"{self.name}.bias")
        return (functional.linear(table, *projection) * self.scale).T.unflatten(0, (self.heads, -1))

    def forward(self, x: Tensor) -> Tensor:
        by_head = x.unflatten(1, (self.heads, -1)).transpose(0, 1)
        return (by_head @ self.value).transpose(0, 1).flatten(1)


class DisentangledAttention(EncoderAttention):
    """`projections` are those of the relative positions, as keys and as queries."""

    buckets: Tensor

    def __init__(
        self, config: Config, buckets: Tensor, rows: int, projections: list[Projection]
    ) -> None:
        super().__init__(config.hidden_size, config.num_attention_heads)
        kinds = config.pos_att_type or []
        if sorted(kinds) not in ([], ["c2p"], ["c2p", "p2c"]):
            raise unsupported("pos_att_type", kinds, "c2p, alone or with p2c")
        self.scale /= (1 + len(kinds)) ** 0.5
        used = len(kinds) if config.relative_attention else 0
        self.tables = nn.ModuleList(
            Projected(config, name, rows, self.scale, bias=bias)
            for name, bias in projections[:used]
        )
        if used:
            register_computed(self, buckets=(buckets + rows // 2).clamp(0, rows - 1).float())

    def relative(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, ...]:
        if not self.tables:
            return None, None, None
        return self.buckets, self.tables[0](q), self.tables[1](k) if len(self.tables) > 1 else None


def relative_positions(config: Config) -> tuple[Tensor, int]:
    """All those that fit in a text, and the farthest that has an embedding."""
    context = config.max_position_embeddings
    farthest = config.max_relative_positions if config.max_relative_positions >= 1 else context
    return torch.arange(-context, context + 1, device="cpu"), farthest


class Deberta(Encoder):
    key_prefixes = ("deberta.", "")
    refused_options = (*Encoder.refused_options, "talking_head")
    names = _NAMES
    pooler_activation = "pooler_hidden_act"
    # The published checkpoints keep a table of positions that they never add.
    unused_keys = (
        rf"{Encoder.unused_keys}|(lm|mask)_predictions\..*"
        r"|.*(position_embeddings|rel_embeddings|word_embeddings\._weight|encoder\.LayerNorm).*"
    )

    def __init__(self, config: Config) -> None:
        hidden = config.hidden_size
        head_size = hidden // config.num_attention_heads
        if getattr(config, "attention_head_size", 0) not in {0, head_size}:
            raise unsupported("attention_head_size", config.attention_head_size)
        width = getattr(config, "embedding_size", hidden)
        sizes = replace(Sizes.of(config), embedding=width)
        super().__init__(config, sizes)
        self.positions = self.positions if config.position_biased_input else None
        self.project = Linear(width, hidden) if width != hidden else nn.Identity()
        self.embedding_norm = sizes.norm()

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        return self.embedding_norm(self.project(self.summed(ids, step)))
