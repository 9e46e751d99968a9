"""How an encoder's outputs become embeddings, scores and labels."""

import io
from typing import Any

import numpy as np

from edgellm.bundle.encoding import Encoding, Function
from edgellm.bundle.manifest import CONFIG, PROJECTIONS
from edgellm.checkpoints.files import Files
from edgellm.checkpoints.sentence.config import (
    LIBRARY_CONFIG,
    TRANSFORMER_CONFIGS,
    LibrarySettings,
    SentenceConfig,
    read_sentence_config,
    sentence_files,
)
from edgellm.checkpoints.sentence.modules import MODULES
from edgellm.checkpoints.sentence.pooling import activation, read_pooling
from edgellm.checkpoints.validation import bad_value, notify_unknown, typed
from edgellm.errors import EdgellmError, notice
from edgellm.models.text_encoder import TextEncoder

_NO_EFFECT = ("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")


def read_encoding(
    files: Files,
    config: dict[str, Any],
    model: TextEncoder,
    tokenizer: Any,
    adapter: Files | None = None,
) -> tuple[Encoding, dict[str, bytes]]:
    """Also gives the files that it needs. `tokenizer` is transformers', or None."""
    files = sentence_files(files, adapter)
    if adapter and files.source != adapter.source and files.find(MODULES):
        notice(
            f"The adapter has no {MODULES}, so its base's modules and prompts apply, as with "
            "`load_adapter` in sentence-transformers."
        )
    sentence = read_sentence_config(files)
    _notify_ignored(files, tokenizer)
    pooling, weights = read_pooling(files, sentence, config, model)
    labels = _labels(config, model)
    scores, rerank_scores = _score_functions(config, sentence.library, len(labels))
    prompts, default_prompt = _prompts(sentence.library)
    side = sentence.truncation_side or (tokenizer.truncation_side if tokenizer else "right")
    found = {
        "hidden_size": model.hidden_size,
        "output_size": model.output_size,
        "types": len(model.types.weight) if model.types else 0,
        "typed_pairs": not tokenizer or "token_type_ids" in tokenizer.model_input_names,
        "padding_id": model.padding_id,
        "longest_text": _max_length(sentence, model, tokenizer),
        "truncation_side": side,
        "lower_case": bool(sentence.transformer.do_lower_case),
        "labels": labels,
        "scores": scores,
        "rerank_scores": rerank_scores,
        "pooling": pooling,
        "prompts": prompts,
        "default_prompt": default_prompt,
    }
    encoding = typed("tokenizer_config.json", found, Encoding)  # the rest has been checked
    saved = io.BytesIO()
    np.savez(saved, **weights)
    return encoding, {PROJECTIONS: saved.getvalue()} if weights else {}


def _notify_ignored(files: Files, tokenizer: Any) -> None:
    if files.find(MODULES):
        known = {*LibrarySettings.__struct_fields__, *_NO_EFFECT}
        given = files.read_json(LIBRARY_CONFIG) or {}
        notify_unknown(LIBRARY_CONFIG, given.keys() - known, "sentence-transformers")
        if files.find("config_setfit.json"):
            notice("This is a SetFit model. Its embedder is read, and its classifier is not.")
        return
    names = (LIBRARY_CONFIG, TRANSFORMER_CONFIGS[0], "1_Pooling/config.json")
    if unread := [name for name in names if files.find(name)]:
        notice(
            f"There is no {MODULES}, so these are ignored, as in sentence-transformers: "
            f"{', '.join(unread)}. Restore {MODULES} if the model had one."
        )
    if tokenizer and tokenizer.chat_template:
        notice("An encoder reads plain text, as in transformers: its chat template is ignored.")


def _max_length(sentence: SentenceConfig, model: TextEncoder, tokenizer: Any) -> int:
    if sentence.max_length and sentence.max_length > model.context:
        notice(
            f"max_seq_length is {sentence.max_length:,}, and the model has {model.context:,} "
            f"positions, so a text may have {model.context:,} tokens."
        )
    stated = sentence.max_length or (tokenizer.model_max_length if tokenizer else model.context)
    return int(min(stated, model.context))


def _labels(config: dict[str, Any], model: TextEncoder) -> list[str]:
    if model.task not in {"sequence-classification", "token-classification"}:
        return []
    count = model.output_size
    names = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if len(names) != count:
        return [f"LABEL_{index}" for index in range(count)]
    if names.keys() != set(range(count)):
        raise EdgellmError(f"id2label in {CONFIG} must number its labels from 0 to {count - 1}.")
    return [names[index] for index in range(count)]


def _score_functions(
    config: dict[str, Any], library: LibrarySettings, labels: int
) -> tuple[Function, Function | None]:
    """That of transformers' pipeline for `classify`, and CrossEncoder's where `rerank` differs."""
    named = (
        library.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if named and labels:
        function = activation(LIBRARY_CONFIG if library.activation_fn else CONFIG, str(named))
        if labels == 1 or function != "none":
            return function, None
        # CrossEncoder saves Identity for any model with several labels, so nobody chose it.
        notice(
            "The labels' scores are those of transformers' pipeline. CrossEncoder gives this "
            "model's logits, which are `model.head(ids)[0]` here."
        )
    if config.get("problem_type") == "regression":
        return "none", "sigmoid" if labels == 1 else None
    independent = config.get("problem_type") == "multi_label_classification"
    return "sigmoid" if independent or labels == 1 else "softmax", None


def _prompts(library: LibrarySettings) -> tuple[dict[str, str], str | None]:
    prompts = {name: prompt or "" for name, prompt in (library.prompts or {}).items()}
    default = library.default_prompt_name
    if default not in (*prompts, None, "query", "document"):  # the library has those two, empty
        raise bad_value(LIBRARY_CONFIG, f"it has no prompt called {default!r}, its default")
    return prompts, default if default in prompts else None
