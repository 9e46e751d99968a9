"""BigBird: a block attends to its neighbours and to both ends, and the ends attend to all.

Outside training, transformers makes every "random" block the first one, so that block counts
several times. It also attends in full to a text that is too short for the pattern.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BigBirdConfig

from edgellm import ops
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, Encoder, EncoderAttention, EncoderBlock, Sizes
from edgellm.models.layers.feeds import rows_of
from edgellm.models.layers.heads import SequenceHead
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.sparse import attend_rows
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported

_NAMES = {"sequence_head.dense": "classifier.dense", "sequence_head.out": "classifier.out_proj"}


class BlockAttention(EncoderAttention):
    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.num_attention_heads)
        self.block, self.random = config.block_size, config.num_random_blocks

    def forward(self, x: Tensor, step: Step) -> Tensor:
        assert step.starts is not None and step.spans is not None
        starts, spans, size = step.starts, step.spans, self.block
        own = (rows_of(step) - starts).div(size, rounding_mode="trunc")
        last = (spans - 1).div(size, rounding_mode="trunc")
        sparse = ((own > 0) & (own < last) & (spans > (5 + 2 * self.random) * size)).long()
        near = (own - 1).clamp(min=1)
        runs = [
            (starts, spans * (1 - sparse)),
            *[(starts, size * sparse)] * (1 + self.random),
            (starts + near * size, (torch.minimum(own + 2, last) - near) * size * sparse),
            (starts + last * size, (spans - last * size) * sparse),
        ]
        qkv = ops.split(self.qkv(x), self.qkv.parts.values())
        return attend_rows(qkv, self.heads, runs, (5 + self.random) * size)


class Model(Encoder):
    config_class = BigBirdConfig
    key_prefixes = ("bert.", "")
    key_renames = renames(BERT_NAMES | _NAMES)

    def __init__(self, config: Any) -> None:
        sizes, kind = Sizes.of(config), config.attention_type
        if kind not in {"block_sparse", "original_full"}:
            raise unsupported("attention_type", kind, "block_sparse and original_full")
        if not config.use_bias:
            raise unsupported("use_bias", False, "true")

        def block(_: int) -> nn.Module:
            return EncoderBlock(sizes, BlockAttention(config))

        super().__init__(config, sizes, block if kind == "block_sparse" else None)
        if self.task == "question-answering":
            raise unsupported("architectures", config.architectures[0], "BigBird's other heads")
        self.word_scale = sizes.hidden**0.5 if config.rescale_embeddings else 1.0

    def make_sequence_head(self, config: Any, sizes: Sizes) -> nn.Module:
        return SequenceHead(sizes.hidden, config.num_labels, activation(config, "hidden_act"))
