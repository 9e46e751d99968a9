"""ELECTRA: its embeddings may be narrower than its layers."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor, nn
from transformers import ElectraConfig

from edgellm import ops
from edgellm.bundle.manifest import Task
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, HEAD_NAMES, Encoder, Sizes
from edgellm.models.layers.weighted import Linear
from edgellm.models.step import Step

_NAMES = {
    "project": "embeddings_project",
    "masked_head.dense": "generator_predictions.dense",
    "masked_head.norm": "generator_predictions.LayerNorm",
    "masked_head.bias": "generator_lm_head.bias",
    "lm_head": "generator_lm_head",
}


class Model(Encoder):
    config_class = ElectraConfig
    key_prefixes = ("electra.", "")
    key_renames = renames(BERT_NAMES | HEAD_NAMES | _NAMES)
    unused_keys = rf"{Encoder.unused_keys}|(discriminator|generator)_.*|.*embeddings_project\..*"
    # A discriminator's head serves only its training.
    tasks: ClassVar[dict[str, Task]] = {"ForPreTraining": "embedding"}
    masked_activation = ops.GELU
    pooler_activation = ops.GELU

    def __init__(self, config: ElectraConfig) -> None:
        narrow, hidden = config.embedding_size, config.hidden_size
        super().__init__(config, replace(Sizes.of(config), embedding=narrow))
        self.project = Linear(narrow, hidden, bias=True) if narrow != hidden else nn.Identity()

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        return self.project(super().embed(ids, step))
