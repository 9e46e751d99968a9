"""The folder's files, and which models fit it."""

import json

import msgspec

from edgellm.bundle.generation import FILTERS, GenerationDefaults
from edgellm.bundle.manifest import CHAT_TEMPLATE, TOKENIZER
from edgellm.bundle.state import RecurrentState
from edgellm.bundle.templates import DEFAULT, templates_in
from edgellm.checkpoints.source import SourceModel
from edgellm.errors import EdgellmError
from edgellm.models.reference.model_stats import ModelStats
from edgellm.models.weights import matrices


def check_fits_optimum(source_model: SourceModel, stats: ModelStats) -> None:
    model = source_model.model
    encoding = source_model.text.encoding
    reasons = {
        "it is an encoder-decoder": model.task == "text2text",
        "it keeps recurrent state": any(
            isinstance(s, RecurrentState) for call in stats.calls for s in call.state
        ),
        "it has experts, which need our kernels": "experts" in stats.ops,
        "some layers share another's KV": any(a.writer != a.layer for a in stats.attention),
        "its layers' heads differ": len({a.keys.shape(1) for a in stats.attention}) > 1,
        "it has a table that stays on disk": any(m.on_host for m in matrices(model).values()),
        "its embedding is a head's output": encoding and encoding.pooling.modes == ("head",),
    }
    for reason in (reason for reason, holds in reasons.items() if holds):
        raise EdgellmError(
            "An Optimum folder takes an encoder or a decoder with a plain KV cache, and not this "
            f"model: {reason}. Leave out --format."
        )


def optimum_files(source_model: SourceModel) -> dict[str, bytes]:
    text = source_model.text
    templates = templates_in(text.files)
    # transformers would read a default template's file in place of a list of named ones.
    kept = (TOKENIZER,) if templates.keys() - {DEFAULT} else (TOKENIZER, CHAT_TEMPLATE)
    files = {name: text.files[name] for name in kept if name in text.files}
    settings = {}
    if TOKENIZER in files:
        listed = {} if CHAT_TEMPLATE in files else templates
        settings["tokenizer_config.json"] = _tokenizer_config(source_model, listed)
    if not text.encoding:
        settings["generation_config.json"] = _generation_config(text.generation)
    return files | {name: json.dumps(value, indent=1).encode() for name, value in settings.items()}


def _tokenizer_config(source_model: SourceModel, templates: dict[str, bytes]) -> dict[str, object]:
    text = source_model.text
    encoding = text.encoding
    types = ["token_type_ids"] if encoding and encoding.types > 1 and encoding.typed_pairs else []
    config: dict[str, object] = {
        **text.special_tokens,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *types, "attention_mask"],
        "model_max_length": encoding.longest_text if encoding else source_model.model.context,
        "clean_up_tokenization_spaces": text.generation.clean_up_tokenization_spaces,
    }
    if encoding:
        config["truncation_side"] = encoding.truncation_side
    if templates:
        config["chat_template"] = [
            {"name": name, "template": source.decode()} for name, source in templates.items()
        ]
    return config


def _generation_config(generation: GenerationDefaults) -> dict[str, object]:
    given, plain = (msgspec.to_builtins(g) for g in (generation, GenerationDefaults()))
    sampling = given.pop("sampling")
    del given["clean_up_tokenization_spaces"]
    given["eos_token_id"] = given.pop("stop_ids") or None
    config = {name: value for name, value in given.items() if value != plain.get(name)}
    changed = {name: value for name, value in sampling.items() if value != plain["sampling"][name]}
    if sampling["temperature"]:  # top_k is written even when off, since transformers' is 50
        return config | changed | {"do_sample": True, "top_k": sampling["top_k"]}
    return config | {name: value for name, value in changed.items() if name not in FILTERS}
