"""Tensors in a checkpoint for which the model has no place."""

import re
from typing import Any

import torch
from transformers import AutoModel, PreTrainedConfig

from edgellm.checkpoints.mapping import unprefixed
from edgellm.checkpoints.validation import first_few
from edgellm.errors import EdgellmError, notice
from edgellm.models.build import parsed_config, quiet_transformers
from edgellm.models.language_model import LanguageModel
from edgellm.models.text_encoder import TextEncoder
from edgellm.models.unsupported import unsupported

_OTHER_HEAD = re.compile(r".*For(\w*Classification|QuestionAnswering|MultipleChoice)")


def check_unexpected_keys(keys: list[str], model: LanguageModel, config: dict[str, Any]) -> None:
    """Say so if transformers ignores these tensors too, and otherwise refuse the checkpoint."""
    if not keys:
        return
    architecture = str((config.get("architectures") or [""])[0])
    if not isinstance(model, TextEncoder) and _OTHER_HEAD.fullmatch(architecture):
        raise unsupported("architectures", architecture, "such heads on encoders, such as BERT")
    expected = _transformers_tensors(config)
    if needed := [key for key in keys if expected is None or unprefixed(model, key) in expected]:
        raise EdgellmError(
            f"The checkpoint has {needed[0]}, for which a model with its config.json has no "
            "place. Check that it is a language model, with its own config."
        )
    notice(
        f"The model in config.json has no place for {first_few(keys, 3)}. They are "
        "ignored, as in transformers."
    )


def _transformers_tensors(config: dict[str, Any]) -> set[str] | None:
    """None for a family that transformers lacks, whose original loader accepts no extra tensor."""
    parsed = parsed_config(config)
    if not isinstance(parsed, PreTrainedConfig):
        return None
    try:
        with torch.device("meta"), quiet_transformers():
            return set(AutoModel.from_config(parsed, trust_remote_code=False).state_dict())
    except Exception:  # a config that only we can build
        return None
