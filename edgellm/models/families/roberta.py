"""RoBERTa: positions count on from the padding id."""

from collections.abc import Callable
from typing import ClassVar

from torch import nn
from transformers import PreTrainedConfig, RobertaConfig

from edgellm import ops
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, Encoder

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
    masked_activation = ops.GELU

    def __init__(
        self, config: PreTrainedConfig, block: Callable[[int], nn.Module] | None = None
    ) -> None:
        super().__init__(config, block=block)
        self.padding_id = config.pad_token_id
        self.context -= config.pad_token_id + 1
