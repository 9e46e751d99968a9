"""A PEFT adapter's files, and the model that they call for."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from edgellm.bundle.manifest import CONFIG
from edgellm.checkpoints.adapters.config import read_adapter_config, unsupported_option
from edgellm.checkpoints.adapters.overlay import Overlay
from edgellm.checkpoints.files import Files
from edgellm.checkpoints.mapping import possible_keys
from edgellm.checkpoints.shards import Shards
from edgellm.errors import EdgellmError
from edgellm.models.build import build_model, text_settings
from edgellm.models.language_model import LanguageModel
from edgellm.models.text_encoder import TextEncoder

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
# The modules that PEFT puts around the model's.
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.|$)")
_FACTOR = re.compile(r"(.+)\.((?:lora|hada|lokr|ia3|trainable_tokens)_\w+(?:\.bias)?)(?:\.weight)?")
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LABELS = re.compile(r"classifier(\.out_proj)?\.weight")
_VOCABULARY_SIZES = ("vocab_size", "vocab_size_per_layer_input")
_SAVE_IT = "Save it again with PEFT's save_pretrained."
TOKEN_ROWS = "trainable_tokens_delta"


@dataclass(frozen=True)
class Saved:
    """A whole tensor of the model, as the adapter holds it."""

    name: str
    key: str
    is_copy: bool  # it was trained apart from any tensor that it was tied to


@dataclass(frozen=True)
class Adapted:
    """A module, and the keys of the adapter's tensors for it by their roles."""

    module: str
    keys: dict[str, str]


class Adapter:
    def __init__(self, files: Files) -> None:
        self.files = files
        self.config = read_adapter_config(files)
        self.tensors = Overlay(Shards(files, _FILES))
        if not self.tensors.shapes:  # as a sharded training run may leave it
            raise EdgellmError(f"The adapter {files.source.location} has no tensors. {_SAVE_IT}")
        self.resizes = False  # known once `model_config` has seen the base
        self.saved: list[Saved] = []
        # Two stacks of experts in one module differ only in the depth of their wrappers.
        factors: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.tensors.shapes:
            wrapped = key.removeprefix(_PREFIX)
            if parts := _FACTOR.fullmatch(wrapped):
                factors[parts[1]][parts[2]] = key
                continue
            if ".lora_" in wrapped:  # ignoring these would export the base model
                raise EdgellmError(f"The adapter has {key}, which PEFT would not load. {_SAVE_IT}")
            name = _WRAPPER.sub("", wrapped)
            is_copy = name == wrapped and self.config.saves_a_copy_of(name)
            self.saved.append(Saved(name, key, is_copy or ".modules_to_save." in wrapped))
        self.adapted = [Adapted(_WRAPPER.sub("", path), keys) for path, keys in factors.items()]

    def model_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The base model's config.json, with the head and the vocabulary that were trained."""
        model = build_model(config)
        architecture = self._architecture(model)
        if isinstance(model, TextEncoder):
            config = config | ({"architectures": [architecture]} if architecture else {})
            config |= self._labels(config)
        elif architecture and architecture.endswith(tuple(_HEADS.values())):
            way_out = "Such heads need an encoder, such as BERT."
            raise unsupported_option("task_type", self.config.task_type or architecture, way_out)

        size = self._vocabulary_size(model)
        self.resizes = size != model.vocab_size
        if not self.resizes:
            return config
        text = text_settings(config)
        sizes = {"vocab_size": size}
        sizes |= {name: size for name in _VOCABULARY_SIZES if text.get(name) == model.vocab_size}
        if "text_config" in config:
            return config | {"text_config": config["text_config"] | sizes}
        return config | sizes

    def _architecture(self, model: LanguageModel) -> str | None:
        """The class that PEFT would load the base model with, or the end of its name."""
        task = self.config.task_type
        if task is None:
            named = (self.config.auto_mapping or {}).get("base_model_class")
            return named if isinstance(named, str) else None
        # A model with a head keeps its layers under a prefix, whatever task_type was given.
        prefixes = tuple(filter(None, model.key_prefixes))
        is_bare = not any(adapted.module.startswith(prefixes) for adapted in self.adapted)
        return "Model" if task == "FEATURE_EXTRACTION" and is_bare else _HEADS.get(task)

    def _labels(self, base: dict[str, Any]) -> dict[str, Any]:
        """PEFT saves no names for labels, but a config.json may have been saved beside it."""
        count = next((self._rows(s) for s in self.saved if _LABELS.fullmatch(s.name)), None)
        if count is None:
            return {}
        for config in (self.files.read_json(CONFIG) or {}, base):
            if isinstance(names := config.get("id2label"), dict) and len(names) == count:
                kept = {key: config.get(key) for key in ("id2label", "label2id", "problem_type")}
                return kept | {"num_labels": count}
        names = {str(label): f"LABEL_{label}" for label in range(count)}
        return {"id2label": names, "label2id": None, "problem_type": None, "num_labels": count}

    def _vocabulary_size(self, model: LanguageModel) -> int:
        ends = {*possible_keys(model, model.table_name), *possible_keys(model, model.head_name)}
        if saved := [self._rows(tensor) for tensor in self.saved if tensor.name in ends]:
            return saved[0]
        trained = (self.config.tokens_of(a.module) for a in self.adapted if TOKEN_ROWS in a.keys)
        return max([model.vocab_size, *(token + 1 for ids in trained for token in ids)])

    def _rows(self, tensor: Saved) -> int:
        return (*self.tensors.shapes[tensor.key], 0)[0]
