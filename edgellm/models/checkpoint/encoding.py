"""How an encoder's outputs become embeddings, scores and labels.

A sentence-transformers folder says so in files of its own, under names that vary by version.
"""

import io
from typing import Any

import msgspec
import numpy as np

from edgellm.bundle.encoding import Encoding, Pooling
from edgellm.bundle.manifest import PROJECTIONS
from edgellm.errors import EdgellmError
from edgellm.models.checkpoint.files import Files
from edgellm.models.checkpoint.shards import Shards
from edgellm.models.text_encoder import TextEncoder

_OLD_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_FUNCTIONS = {"Identity": "none", "Tanh": "tanh", "Sigmoid": "sigmoid", "ReLU": "relu"}
_NO_EFFECT = {
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
}


def _lacks(file: str, what: str) -> EdgellmError:
    return EdgellmError(f"{file} has {what}, which edgellm lacks. Use a checkpoint without it.")


def sentence_modules(files: Files) -> list[tuple[str, str]]:
    """The kind and the folder of each module that follows the encoder."""
    path = files.find("modules.json")
    try:
        listed = msgspec.json.decode(path.read_text("utf-8-sig")) if path else []
        modules = [(str(m["type"]).rpartition(".")[2], str(m["path"])) for m in listed]
    except (ValueError, TypeError, KeyError) as error:
        raise EdgellmError(f"{path} is not a list of modules. Download it again.") from error
    if modules and modules[0] != ("Transformer", ""):
        raise _lacks("modules.json", f"{modules[0][0]} in {modules[0][1]!r} as its first module")
    for _, folder in modules:
        if "/" in folder or folder.startswith("."):
            raise _lacks("modules.json", f"a module outside the checkpoint, in {folder!r}")
    return modules[1:]


def _function(file: str, name: object) -> str:
    if (kind := str(name).rpartition(".")[2]) not in _FUNCTIONS:
        raise _lacks(file, f"the activation {name}")
    return _FUNCTIONS[kind]


def _pooling(files: Files, model: TextEncoder) -> tuple[dict[str, Any], dict[str, Any]]:
    found: dict[str, Any] = {"modes": model.pooling, "after": []}
    weights, width = {}, 0
    for index, (kind, folder) in enumerate(sentence_modules(files)):
        name = f"{folder}/config.json"
        own = files.read_json(name) or {}
        ends = {own.get(f"module_{end}_name") for end in ("input", "output")}
        if ends - {None, "sentence_embedding"} or own.get("use_residual"):
            raise _lacks(name, "a residual, or other inputs than the sentence's embedding")
        if kind == "Pooling" and index == 0:
            old = [mode for key, mode in _OLD_MODES.items() if own.get(f"pooling_mode_{key}")]
            modes = own.get("pooling_mode") or old or "mean"
            found["modes"] = [modes] if isinstance(modes, str) else modes
            found["include_prompt"] = own.get("include_prompt", True)
            width = model.hidden_size * len(found["modes"])
        elif kind == "Normalize" and index:
            found["after"].append("normalize")
        elif kind == "Dense" and index:
            names = (f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin")
            shards = Shards(files, names)
            if shards.shapes.get("linear.weight", ())[1:] != (width,):
                raise EdgellmError(f"The weights in {folder} do not take {width} inputs.")
            for key in shards.shapes.keys() & {"linear.weight", "linear.bias"}:
                weights[f"{len(found['after'])}.{key}"] = shards.read(key, slice(None)).numpy()
            found["after"] += ["linear", _function(name, own.get("activation_function", "Tanh"))]
            width = shards.shapes["linear.weight"][0]
        else:
            raise _lacks("modules.json", f"the module {kind} in that place")
    return found, weights


def _scores(config: dict[str, Any], library: dict[str, Any], labels: int) -> str:
    """As sentence-transformers gives a reranker's, and transformers' pipeline a classifier's."""
    named = (
        library.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if named and labels == 1:
        return _function("config.json", named)
    if config.get("problem_type") == "regression":
        return "none"
    several = config.get("problem_type") == "multi_label_classification"
    return "sigmoid" if several or labels == 1 else "softmax"


def read_encoding(
    files: Files, config: dict[str, Any], model: TextEncoder, tokenizer: Any
) -> tuple[Encoding, dict[str, bytes]]:
    """Also gives the files that it needs."""
    longest = int(tokenizer.model_max_length) if tokenizer else model.context
    library = files.read_json("config_sentence_transformers.json") or {}
    own = files.read_json("sentence_bert_config.json") or {}
    for name in sorted(name for name in own.keys() - _NO_EFFECT if own[name]):
        raise _lacks("sentence_bert_config.json", name)
    pooling, weights = _pooling(files, model)
    pooling |= {"size": library.get("truncate_dim")}
    names = config.get("id2label") or {}
    labelled = model.task in {"sequence-classification", "token-classification"}
    labels = [names.get(str(i), f"LABEL_{i}") for i in range(model.output_size * labelled)]
    found = {
        "hidden_size": model.hidden_size,
        "output_size": model.output_size,
        "types": len(model.types.weight) if model.types else 0,
        "typed_pairs": not tokenizer or "token_type_ids" in tokenizer.model_input_names,
        "padding_id": model.padding_id,
        "longest_text": own.get("max_seq_length") or min(longest, model.context),
        "lower_case": own.get("do_lower_case", False),
        "labels": [str(label) for label in labels],
        "scores": _scores(config, library, len(labels)),
        "prompts": {k: v or "" for k, v in (library.get("prompts") or {}).items()},
        "default_prompt": library.get("default_prompt_name"),
    }
    try:
        found["pooling"] = msgspec.convert(pooling, Pooling)
        encoding = msgspec.convert(found, Encoding)
    except msgspec.ValidationError as error:
        raise EdgellmError(f"A sentence-transformers file has a bad value: {error}.") from error
    saved = io.BytesIO()
    np.savez(saved, **weights)
    return encoding, {PROJECTIONS: saved.getvalue()} if weights else {}
