"""BigBird: a block attends to its neighbours and to both ends, and the ends attend to all.

Outside training, transformers makes every "random" block the first one, so that block counts
several times. It also attends in full to a text that is too short for the pattern.
"""

import torch
from torch import Tensor
from transformers import BigBirdConfig

from edgellm.models.config import required
from edgellm.models.language_model import renames
from edgellm.models.layers.chunks import token_indices
from edgellm.models.layers.encoder import BERT_NAMES, Encoder, EncoderAttention, EncoderBlock, Sizes
from edgellm.models.layers.sparse import attend_rows
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported

_NAMES = {"sequence_head.dense": "classifier.dense", "sequence_head.out": "classifier.out_proj"}


class BlockAttention(EncoderAttention):
    def __init__(self, config: BigBirdConfig) -> None:
        super().__init__(config.hidden_size, config.num_attention_heads)
        self.block, self.random = config.block_size, config.num_random_blocks

    def forward(self, x: Tensor, step: Step) -> Tensor:
        assert step.starts is not None and step.spans is not None
        starts, spans, size = step.starts, step.spans, self.block
        block = (token_indices(x) - starts).div(size, rounding_mode="trunc")
        last = (spans - 1).div(size, rounding_mode="trunc")
        sparse = ((block > 0) & (block < last) & (spans > (5 + 2 * self.random) * size)).long()
        near = (block - 1).clamp(min=1)
        runs = [
            (starts, spans * (1 - sparse)),
            *[(starts, size * sparse)] * (1 + self.random),
            (starts + near * size, (torch.minimum(block + 2, last) - near) * size * sparse),
            (starts + last * size, (spans - last * size) * sparse),
        ]
        return attend_rows(self.qkv.split(x), self.heads, runs, (5 + self.random) * size)


class Model(Encoder):
    config_class = BigBirdConfig
    key_renames = renames(BERT_NAMES | _NAMES)
    pooler_activation = "hidden_act"

    def __init__(self, config: BigBirdConfig) -> None:
        if (kind := config.attention_type) not in {"block_sparse", "original_full"}:
            raise unsupported("attention_type", kind, "block_sparse and original_full")
        if not config.use_bias:
            raise unsupported("use_bias", False, "true")
        super().__init__(config)
        if self.task == "question-answering":
            architecture = required(config.architectures)[0]
            raise unsupported("architectures", architecture, "BigBird's other heads")
        self.word_scale = config.hidden_size**0.5 if config.rescale_embeddings else 1.0

    def block(self, config: BigBirdConfig, sizes: Sizes, layer: int) -> EncoderBlock:
        is_sparse = config.attention_type == "block_sparse"
        return EncoderBlock(sizes, BlockAttention(config) if is_sparse else None)
