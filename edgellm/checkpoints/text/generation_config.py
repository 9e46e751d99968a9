"""A checkpoint's generation options, as a bundle's defaults."""

from contextlib import suppress
from typing import Any

import msgspec
from transformers import GenerationConfig

from edgellm.bundle.generation import FILTERS, LARGEST_BIAS, GenerationDefaults, Sampling
from edgellm.bundle.manifest import CONFIG
from edgellm.checkpoints.files import Files
from edgellm.checkpoints.validation import lacking, typed
from edgellm.errors import notice
from edgellm.models.build import text_settings

Options = dict[str, Any]
FILE = "generation_config.json"

# Options that would change the text, by the value that turns them off.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("max_time", "dola_layers", "force_words_ids", "constraints"), 0),
    **dict.fromkeys(("token_healing", "watermarking_config"), 0),
}
_DERIVED = ("stop_ids", "stop_strings", "sampling", "clean_up_tokenization_spaces")
_AS_NAMED = [name for name in GenerationDefaults.__struct_fields__ if name not in _DERIVED]
_SAMPLING = Sampling.__struct_fields__
# transformers' defaults, which its older versions wrote into every file.
_UNSET = (
    msgspec.to_builtins(GenerationDefaults())
    | msgspec.to_builtins(Sampling(temperature=1, top_k=50))
    | {"max_length": 20, "do_sample": False}
)


def read_generation(
    files: Files, adapter: Files | None, config: Options, tokenizer: Any, task: str
) -> GenerationDefaults:
    # Older checkpoints keep their options in config.json.
    in_config = _set_in(text_settings(config)) | _set_in(config)
    saved = files.read_json(FILE)
    name, options = (CONFIG, in_config) if saved is None else (FILE, _set_in(saved))
    if saved is not None:
        _notify_ignored(CONFIG, in_config, options, f"{FILE} takes its place")
        known = {*vars(GenerationConfig()), *_SAMPLING, "_commit_hash"}
        if unknown := sorted(options.keys() - known):
            notice(f"{FILE} sets {_names(unknown)}, which transformers and edgellm ignore.")
    if adapter and (tuned := _set_in(adapter.read_json(FILE) or {})):
        reason = "transformers and PEFT read only the base model's"
        _notify_ignored(f"the adapter's {FILE}", tuned, options, reason, "eos_token_id")
    _check_implemented(name, options)

    defaults = {key: options[key] for key in _AS_NAMED if options.get(key, []) != []}
    if defaults.get("max_length") == _UNSET["max_length"]:
        del defaults["max_length"]
    is_from_config = saved is None or options.get("_from_model_config")
    if is_from_config and options.get("force_bos_token_to_be_generated"):
        defaults["forced_bos_token_id"] = options.get("bos_token_id")
    if task == "text2text":
        # transformers takes the first of these that is given.
        keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        starts = (file[key] for key in keys for file in (options, in_config) if key in file)
        defaults["decoder_start_token_id"] = next(starts, 0)
    with suppress(KeyError, TypeError, ValueError):  # a bad value is named below
        defaults["sequence_bias"] = [
            (ids, max(min(bias, LARGEST_BIAS), -LARGEST_BIAS))
            for ids, bias in options["sequence_bias"]
        ]
    defaults |= {
        "stop_ids": _stop_ids(name, options, config, tokenizer),
        "stop_strings": _listed(options.get("stop_strings")),
        "sampling": _sampling(name, options),
    }
    return typed(name, defaults, GenerationDefaults)


def _check_implemented(name: str, options: Options) -> None:
    for option, off in _NOT_IMPLEMENTED.items():
        if options.get(option, off) not in (off, []):
            raise lacking(name, option)
    samples = options.get("do_sample")
    has_beams = options.get("num_beams", 1) != 1
    if samples and has_beams:
        raise lacking(name, "do_sample together with num_beams")
    # It asks for contrastive search only in place of greedy search.
    contrasts = options.get("penalty_alpha") and options.get("top_k") not in (0, 1)
    if contrasts and not (samples or has_beams):
        raise lacking(name, "penalty_alpha")
    if options.get("num_return_sequences", 1) != 1:
        notice(f"{name} sets num_return_sequences, but each call writes one reply.")


def _sampling(name: str, options: Options) -> Options:
    sampling = {key: options[key] for key in _SAMPLING if key in options}
    if sampling.get("top_k") == -1:  # this also means "off"
        sampling["top_k"] = 0
    if penalties := [key for key in ("frequency_penalty", "presence_penalty") if sampling.get(key)]:
        notice(f"{name} sets {_names(penalties)}, which edgellm applies and transformers does not.")
    if options.get("do_sample"):
        return {key: _UNSET[key] for key in ("temperature", "top_k")} | sampling
    filters = ("temperature", *FILTERS)
    if unused := [key for key in filters if sampling.get(key) and _is_set(key, options)]:
        notice(
            f"{name} sets {_names(unused)} but not do_sample, so replies are not sampled by "
            "default, as in transformers."
        )
    return sampling | {"temperature": 0.0}


def _stop_ids(name: str, options: Options, config: Options, tokenizer: Any) -> list[int]:
    """The union of every file's, since a fine-tune often updates only one of them."""

    def ids_in(file: str, settings: Options) -> set[int]:
        listed = {"eos_token_id": _listed(settings.get("eos_token_id"))}
        # A negative id means "none".
        return {i for i in typed(file, listed, dict[str, list[int]])["eos_token_id"] if i >= 0}

    primary = ids_in(name, options)
    others = (ids_in(CONFIG, config) | ids_in(CONFIG, text_settings(config))) - primary
    if tokenizer is None:
        return sorted(primary | others)
    # A config may keep its class's default id, which in this vocabulary is a piece of text.
    lone = config.get("eos_token_id")
    if primary and isinstance(lone, int) and lone in others - tokenizer.added_tokens_decoder.keys():
        others.remove(lone)
        notice(
            f"Replies go on past {CONFIG}'s eos_token_id {lone}, as in transformers, since that "
            "token is ordinary text."
        )
    if others := others | (set(_listed(tokenizer.eos_token_id)) - primary):
        notice(
            f"Replies also stop at the ids {sorted(others)}, which the tokenizer or {CONFIG} gives "
            f"as its end of text. transformers stops only at {name}'s {sorted(primary)}."
        )
    return sorted(primary | others)


def _notify_ignored(file: str, unread: Options, options: Options, reason: str, *more: str) -> None:
    keys = (*_AS_NAMED, *_SAMPLING, "do_sample", "stop_strings", *more)
    given = (key for key in keys if key != "decoder_start_token_id" and _is_set(key, unread))
    differing = [key for key in given if _listed(unread[key]) != _listed(options.get(key))]
    if differing:
        notice(f"{_names(differing)} in {file} is ignored, since {reason}.")


def _set_in(settings: Options) -> Options:
    return {key: value for key, value in settings.items() if value is not None}


def _is_set(key: str, options: Options) -> bool:
    return options.get(key) not in (None, [], _UNSET.get(key))


def _names(keys: list[str]) -> str:
    return ", ".join(key if key.isidentifier() else repr(key) for key in keys)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
