"""DPR's question and passage encoders: BERT's first token, without its pooler."""

from typing import ClassVar

from transformers import DPRConfig

from edgellm.bundle.manifest import Task
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, Encoder
from edgellm.models.layers.heads import Dense

_ENCODERS = ("QuestionEncoder", "ContextEncoder")
_NAMES = {ours: f"bert_model.{theirs}" for ours, theirs in BERT_NAMES.items()}


class Model(Encoder):
    config_class = DPRConfig
    key_prefixes = ("question_encoder.", "ctx_encoder.", "")
    key_renames = renames(_NAMES | {"embedding_head": "encode_proj"})
    tasks: ClassVar[dict[str, Task]] = dict.fromkeys(_ENCODERS, "embedding")
    pooling = ("head",)

    def __init__(self, config: DPRConfig) -> None:
        super().__init__(config)
        if config.projection_dim > 0:
            self.output_size = config.projection_dim
            self.embedding_head = Dense(config.hidden_size, config.projection_dim)
