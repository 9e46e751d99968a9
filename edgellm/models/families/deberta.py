"""DeBERTa 1: each head's Q, K and V lie together, and K has no bias."""

from collections.abc import Iterator

from transformers import DebertaConfig

from edgellm.models.language_model import renames
from edgellm.models.layers.disentangled import Deberta, DisentangledAttention, relative_positions
from edgellm.models.layers.encoder import EncoderBlock, Sizes
from edgellm.models.layers.weighted import Linear, Piece


class InterleavedQkv(Linear):
    def __init__(self, name: str, hidden: int, heads: int) -> None:
        super().__init__(hidden, dict.fromkeys("qkv", hidden), bias=True)
        self.name, self.heads = name, heads

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        (rows, hidden), name = self.weight.shape, self.name
        size = hidden // self.heads
        if leaf == "bias":
            q_and_k = Piece(f"{name}.q_bias", (hidden,), hidden, padding=hidden)
            yield [q_and_k, Piece(f"{name}.v_bias", (hidden,), hidden)]
            return
        firsts = ((3 * head + part) * size for part in range(3) for head in range(self.heads))
        yield [Piece(f"{name}.in_proj.weight", (rows, hidden), size, first=at) for at in firsts]


class Model(Deberta):
    config_class = DebertaConfig
    key_renames = renames(Deberta.names)

    def block(self, config: DebertaConfig, sizes: Sizes, layer: int) -> EncoderBlock:
        name = f"encoder.layer.{layer}.attention.self"
        projections = [(f"{name}.pos_proj", False), (f"{name}.pos_q_proj", True)]
        distances, farthest = relative_positions(config)
        attention = DisentangledAttention(config, distances, 2 * farthest, projections)
        attention.qkv = InterleavedQkv(name, sizes.hidden, sizes.heads)
        return EncoderBlock(sizes, attention)
