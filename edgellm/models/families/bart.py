"""BART: post-norm, with learned positions and a bias on its logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BartConfig

from edgellm import ops
from edgellm.models.language_model import renames
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.encoder import EncoderAttention, EncoderBlock, Sizes
from edgellm.models.layers.mlp import kernel_activation
from edgellm.models.layers.seq2seq import CrossAttention, Seq2Seq
from edgellm.models.layers.weighted import Embedding, Piece, parameter, table_and_head
from edgellm.models.step import Step
from edgellm.models.unsupported import refuse_options, unsupported

_UNUSED_POSITIONS = 2


def _names(ours: str, theirs: str) -> dict[str, str]:
    own = {f"attention.{part}": f"self_attn.{part}_proj" for part in "qkv"}
    own |= {f"cross.{part}": f"encoder_attn.{part}_proj" for part in ("q", "k", "v", "out")}
    own |= {"out": "self_attn.out_proj", "attention_norm": "self_attn_layer_norm"}
    own |= {"cross_norm": "encoder_attn_layer_norm", "norm": "final_layer_norm"}
    own |= {"mlp.up": "fc1", "mlp.down": "fc2"}
    return {f"{ours}.N.{key}": f"{theirs}.layers.N.{name}" for key, name in own.items()} | {
        f"{theirs}_input.positions": f"{theirs}.embed_positions",
        f"{theirs}_input.norm": f"{theirs}.layernorm_embedding",
    }


class Positions(Embedding):
    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        rows, width = self.weight.shape
        shape = (rows + _UNUSED_POSITIONS, width)
        yield [Piece(f"{path}.{leaf}", shape, rows, first=_UNUSED_POSITIONS)]


class Input(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.positions = Positions(config.max_position_embeddings, config.d_model, sensitive=True)
        self.norm = nn.LayerNorm(config.d_model)
        self.scale = config.d_model**0.5 if config.scale_embedding else None

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.norm((x * self.scale if self.scale else x) + self.positions(step.positions))


class CausalAttention(EncoderAttention):
    def __init__(self, sizes: Sizes, layer: int) -> None:
        super().__init__(sizes.hidden, sizes.heads)
        self.cache = KvCache(layer, sizes.heads, sizes.hidden // sizes.heads)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = ops.split(self.qkv(x), self.qkv.parts.values())
        self.cache.store(k, v, step)
        return self.cache.attend(q, step, self.scale)


class DecoderBlock(EncoderBlock):
    def __init__(self, sizes: Sizes, layer: int) -> None:
        super().__init__(sizes, CausalAttention(sizes, layer))
        size = sizes.hidden // sizes.heads
        self.cross = CrossAttention(layer, sizes.hidden, sizes.heads, size, size**-0.5, bias=True)
        self.cross_norm = sizes.norm()

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.attention_norm(x + self.out(self.attention(x, step)))
        x = self.cross_norm(x + self.cross(x, step))
        return self.norm(x + self.mlp(x))


class Model(Seq2Seq):
    config_class = BartConfig
    key_renames = renames(
        _names("encoder_layers", "encoder")
        | _names("layers", "decoder")
        | {"shared": "decoder.embed_tokens", "decoder.embed_tokens": "encoder.embed_tokens"}
    )
    unused_keys = r".*\.(embed_tokens\.weight|version)"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        refuse_options(config, "normalize_before", "add_final_layer_norm")
        if not config.tie_word_embeddings:  # the encoder and the decoder would each have a table
            raise unsupported("tie_word_embeddings", False)
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings
        kind = kernel_activation("activation_function", config.activation_function)

        def sizes(stack: str) -> Sizes:
            own = (
                getattr(config, f"{stack}_{n}") for n in ("layers", "attention_heads", "ffn_dim")
            )
            layers, heads, inner = own
            return Sizes(config.d_model, layers, heads, inner, kind, 1e-5, config.d_model, 0)

        first, second = sizes("encoder"), sizes("decoder")
        self.shared, _ = table_and_head(self.vocab_size, config.d_model, tied=True)
        self.encoder_input, self.decoder_input = Input(config), Input(config)
        self.encoder_layers = nn.ModuleList(
            EncoderBlock(first, EncoderAttention(first.hidden, first.heads))
            for _ in range(first.layers)
        )
        self.layers = nn.ModuleList(DecoderBlock(second, i) for i in range(second.layers))
        self.final_logits_bias = parameter(1, self.vocab_size)
        self.if_absent = {"final_logits_bias": torch.zeros(1, self.vocab_size, device="cpu")}

    def encode(self, ids: Tensor, step: Step) -> Tensor:
        x = self.encoder_input(self.shared(ids), step)
        for layer in self.encoder_layers:
            x = layer(x, step)
        return x

    def decode(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x = self.decoder_input(self.shared(ids), step)
        for layer in self.layers:
            x = layer(x, step)
        return ops.linear(x.index_select(0, wanted), self.shared.weight, self.final_logits_bias[0])
