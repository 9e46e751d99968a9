"""XLM-R, which is RoBERTa with another tokenizer."""

from transformers import XLMRobertaConfig

from edgellm.models.families import roberta


class Model(roberta.Model):
    config_class = XLMRobertaConfig
