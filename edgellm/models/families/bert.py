"""BERT, and models in its format such as MiniLM and E5."""

from transformers import BertConfig

from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, Encoder, Sizes


class Model(Encoder):
    config_class = BertConfig
    key_prefixes = ("bert.", "")
    key_renames = renames(BERT_NAMES)

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, Sizes.of(config))
