"""RoBERTa: positions count on from the padding id."""

from typing import ClassVar

from transformers import PreTrainedConfig, RobertaConfig

from edgellm import ops
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, HEAD_NAMES, Encoder

_NAMES = HEAD_NAMES | {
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

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.padding_id = config.pad_token_id
        self.context -= config.pad_token_id + 1
