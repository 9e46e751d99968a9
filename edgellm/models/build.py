"""From a config.json to our definition of the model, without weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils import logging

from edgellm.errors import EdgellmError
from edgellm.models.config import MAX_LAYERS, FamilyConfig
from edgellm.models.families import family
from edgellm.models.language_model import LanguageModel
from edgellm.models.unsupported import fp8_block_size, not_a_model, refuse_options, unsupported

_MAX_EXPERTS = 4096
_LAYER_COUNTS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"]
_LAYER_COUNTS += ["num_decoder_layers", "encoder_layers", "decoder_layers"]  # of encoder-decoders


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its warnings are advice on using its own models, which we do not."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def build_model(settings: dict[str, Any]) -> LanguageModel:
    try:
        config = parsed_config(settings)
        model_class = family(settings.get("model_type"))
        refuse_options(config, *model_class.refused_options)
        with torch.device("meta"):
            return model_class(config).eval().requires_grad_(False)
    except EdgellmError:
        raise
    except Exception as error:  # a bad value can fail anywhere in transformers or in Torch
        raise not_a_model(error) from error


def parsed_config(settings: dict[str, Any]) -> PreTrainedConfig | FamilyConfig:
    """The config of the text model."""
    model_class = family(settings.get("model_type"))
    settings = model_class.prepared(text_settings(settings))
    _check_common_options(settings, model_class)
    with quiet_transformers():
        # transformers saves infinity as an object, and decodes that only when it reads a file.
        decoded = PreTrainedConfig._decode_special_floats(copy.deepcopy(settings))
        return model_class.config_class.from_dict(decoded)


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a multimodal config, with what the whole decides for it."""
    if "text_config" not in settings:
        return settings
    inherited = settings.keys() & {"tie_word_embeddings", "quantization_config"}
    return settings["text_config"] | {name: settings[name] for name in sorted(inherited)}


def _check_common_options(settings: dict[str, Any], model_class: type[LanguageModel]) -> None:
    if (quantization := settings.get("quantization_config")) and model_class.reads_fp8:
        fp8_block_size(quantization)
    elif quantization:
        raise EdgellmError(
            "config.json has a quantization_config: the checkpoint is already quantized. "
            "Export the original fp32, fp16 or bf16 checkpoint."
        )
    for name in _LAYER_COUNTS:
        if isinstance(layers := settings.get(name), int) and not 1 <= layers <= MAX_LAYERS:
            raise unsupported(name, layers, f"1 to {MAX_LAYERS}")
    for overrides in (settings.get("per_layer_config") or {}).values():
        for name in sorted(overrides.keys() - set(model_class.per_layer_options)):
            raise unsupported(f"one layer's {name}", overrides[name])
    for name in ("num_experts", "num_local_experts", "moe_num_experts", "n_routed_experts"):
        count = (settings.get("ffn_config") or settings).get(name)
        if isinstance(count, int) and count > _MAX_EXPERTS:
            raise unsupported(name, count, f"up to {_MAX_EXPERTS}")
    if settings.get("is_causal") is False:
        raise unsupported("is_causal", False)
    for name in ("use_bidirectional_attention", "is_encoder_decoder", "pruned_heads"):
        if settings.get(name) and (name, settings[name]) not in model_class.harmless_options:
            raise unsupported(name, settings[name])
