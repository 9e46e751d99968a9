"""BART: post-norm, with learned positions and a bias on its logits."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import BartConfig

from edgellm import ops
from edgellm.models.config import required
from edgellm.models.language_model import renames, run_layers
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.encoder import EncoderAttention, EncoderBlock, Sizes
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.seq2seq import CrossAttention, Seq2Seq
from edgellm.models.layers.weighted import Embedding, Piece, parameter
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_UNUSED_POSITIONS = 2


def _names(ours: str, theirs: str) -> dict[str, str]:
    names = {f"attention.{part}": f"self_attn.{part}_proj" for part in "qkv"}
    names |= {f"cross.{part}": f"encoder_attn.{part}_proj" for part in ("q", "k", "v", "out")}
    names |= {"out": "self_attn.out_proj", "attention_norm": "self_attn_layer_norm"}
    names |= {"cross_norm": "encoder_attn_layer_norm", "norm": "final_layer_norm"}
    names |= {"mlp.up": "fc1", "mlp.down": "fc2"}
    return {f"{ours}.N.{key}": f"{theirs}.layers.N.{name}" for key, name in names.items()} | {
        f"{theirs}_input.positions": f"{theirs}.embed_positions",
        f"{theirs}_input.norm": f"{theirs}.layernorm_embedding",
    }


class Positions(Embedding):
    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        rows, width = self.weight.shape
        shape = (rows + _UNUSED_POSITIONS, width)
        yield [Piece(f"{path}.{leaf}", shape, rows, first=_UNUSED_POSITIONS)]


class Input(nn.Module):
    def __init__(self, context: int, hidden: int) -> None:
        super().__init__()
        self.positions = Positions(context, hidden, sensitive=True)
        self.norm = nn.LayerNorm(hidden)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.norm(x + self.positions(step.positions))


class CausalAttention(EncoderAttention):
    def __init__(self, sizes: Sizes, layer: int) -> None:
        super().__init__(sizes.hidden, sizes.heads)
        self.cache = KvCache(layer, sizes.heads, sizes.hidden // sizes.heads)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.cache(self.qkv.split(x), step)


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
    refused_options = ("normalize_before", "add_final_layer_norm")
    key_renames = renames(
        _names("encoder_layers", "encoder")
        | _names("layers", "decoder")
        | {"shared": "decoder.embed_tokens", "decoder.embed_tokens": "encoder.embed_tokens"}
    )
    unused_keys = r".*\.(embed_tokens\.weight|version)"

    def __init__(self, config: BartConfig) -> None:
        super().__init__(config)
        if not config.tie_word_embeddings:  # the encoder and the decoder would each have a table
            raise unsupported("tie_word_embeddings", False)
        self.context = config.max_position_embeddings
        hidden = required(config.d_model)
        kind = activation(config, "activation_function")

        def sizes(stack: str) -> Sizes:
            names = ("layers", "attention_heads", "ffn_dim")
            layers, heads, inner = (getattr(config, f"{stack}_{name}") for name in names)
            return Sizes(hidden, layers, heads, inner, kind, 1e-5, hidden, 0)

        encoder, decoder = sizes("encoder"), sizes("decoder")
        self.shared = Embedding(config.vocab_size, hidden, sensitive=True)
        self.scale = hidden**0.5 if config.scale_embedding else None
        self.encoder_input = Input(self.context, hidden)
        self.decoder_input = Input(self.context, hidden)
        self.encoder_layers = nn.ModuleList(EncoderBlock(encoder) for _ in range(encoder.layers))
        self.layers = nn.ModuleList(DecoderBlock(decoder, i) for i in range(decoder.layers))
        self.final_logits_bias = parameter(1, self.vocab_size)
        self.if_absent = {"final_logits_bias": torch.zeros(1, self.vocab_size, device="cpu")}

    def lookup(self, ids: Tensor) -> Tensor:
        return self.shared(ids) * self.scale if self.scale else self.shared(ids)

    def encode(self, ids: Tensor, step: Step) -> Tensor:
        x = self.encoder_input(self.input_embeddings(ids, step), step)
        return run_layers(self.encoder_layers, x, step)

    def decode(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.decoder_input(self.input_embeddings(ids, step), step)
        x = select(run_layers(self.layers, x, step), logit_indices)
        return ops.linear(x, self.shared.weight, self.final_logits_bias[0])
