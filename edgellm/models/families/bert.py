"""BERT, and models in its format such as MiniLM and E5."""

from transformers import BertConfig

from edgellm.models.layers.encoder import Encoder


class Model(Encoder):
    config_class = BertConfig
