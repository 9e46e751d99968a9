"""RoBERTa: positions count on from the padding id."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig, RobertaConfig

from edgellm import ops
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, Encoder, Sizes
from edgellm.models.layers.heads import SequenceHead

_NAMES = {
    "sequence_head.dense": "classifier.dense",
    "sequence_head.out": "classifier.out_proj",
    "masked_head.dense": "lm_head.dense",
    "masked_head.norm": "lm_head.layer_norm",
    "masked_head.bias": "lm_head.decoder.bias",
    "lm_head.weight": "lm_head.decoder.weight",
    "lm_head.decoder.bias": "lm_head.bias",
}


class Model(Encoder):
    config_class: ClassVar[type[PreTrainedConfig]] = RobertaConfig
    key_prefixes = ("roberta.", "")
    key_renames = renames({k: v for k, v in BERT_NAMES.items() if k != "lm_head"} | _NAMES)

    def __init__(self, config: Any, block: Callable[[int], nn.Module] | None = None) -> None:
        super().__init__(config, Sizes.of(config), block)
        self.padding_id = config.pad_token_id
        self.context -= config.pad_token_id + 1

    def make_sequence_head(self, config: Any, sizes: Sizes) -> nn.Module:
        return SequenceHead(sizes.hidden, config.num_labels, torch.tanh)

    def masked_gate(self, sizes: Sizes) -> int:
        return ops.GELU
