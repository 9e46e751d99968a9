"""The config of the model that a checkpoint and an adapter make together."""

from typing import Any

from transformers.configuration_utils import get_configuration_file

from edgellm.bundle.fingerprint import is_inside
from edgellm.bundle.manifest import CONFIG
from edgellm.checkpoints.adapters.adapter import Adapter
from edgellm.checkpoints.files import Files
from edgellm.checkpoints.origin import NAME_THE_BASE
from edgellm.checkpoints.sentence.config import encoder_config, sentence_files
from edgellm.errors import EdgellmError, notice
from edgellm.models.families import family
from edgellm.models.unsupported import unsupported


def read_model_config(files: Files, adapter: Adapter | None) -> dict[str, Any]:
    config = _for_this_transformers(files, files.read_json(CONFIG) or {})
    model_class = family(config.get("model_type"))
    if config.get("auto_map"):
        notice(
            f"{CONFIG} names code of its own in auto_map, which is not run. The model is read as "
            f"a standard {config['model_type']}, as transformers does without trust_remote_code."
        )
    if adapter and config.get("quantization_config") and not model_class.reads_fp8:
        raise EdgellmError(
            f"The adapter's base, {files.source.location}, is already quantized. {NAME_THE_BASE}."
        )
    config = adapter.model_config(config) if adapter else config
    return encoder_config(sentence_files(files, adapter.files if adapter else None), config)


def _for_this_transformers(files: Files, config: dict[str, Any]) -> dict[str, Any]:
    """config.json may list other configs, each for transformers from some version on."""
    if "configuration_files" not in config:
        return config
    try:
        name = get_configuration_file(config["configuration_files"])
    except (ValueError, TypeError, AttributeError) as error:
        raise unsupported("configuration_files", config["configuration_files"]) from error
    versioned = files.read_json(name) if is_inside(name) else None
    if versioned is None:
        raise EdgellmError(f"{files.source.location} lacks {name}, which {CONFIG} names.")
    if name != CONFIG:
        notice(f"{name} is read in place of {CONFIG}, which names it, as in transformers.")
    return {key: value for key, value in versioned.items() if key != "configuration_files"}
