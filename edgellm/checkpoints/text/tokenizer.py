"""A checkpoint's tokenizer. transformers builds it, so that our ids are the ones that it gives."""

import json
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from edgellm.bundle.manifest import CONFIG, TOKENIZER
from edgellm.checkpoints.text.tokenizer_files import (
    ADDED_TOKENS,
    SETTINGS,
    SPECIAL_TOKENS,
    TokenizerFiles,
)
from edgellm.checkpoints.validation import lacking
from edgellm.errors import EdgellmError, notice, summary
from edgellm.models.build import quiet_transformers


def load_tokenizer(files: TokenizerFiles, config: dict[str, Any]) -> Any:
    """None if there is no vocabulary. Its `backend_tokenizer` alone gives the same ids."""
    if not files.has_vocabulary:
        if files.settings:
            notice(f"There is a {SETTINGS} but no vocabulary, so the model takes only token ids.")
        return None
    tokenizer = _built(files, config)
    if not tokenizer.is_fast:
        raise EdgellmError(
            f"The tokenizer is a {type(tokenizer).__name__}, which runs only in transformers' own "
            f"Python code. edgellm needs one that a {TOKENIZER} can describe."
        )
    if tokenizer.split_special_tokens:
        raise lacking(SETTINGS, "split_special_tokens")
    if tokenizer.sanitize_control_tokens and _has_plain_control_tokens(tokenizer):
        raise lacking(SETTINGS, "sanitize_control_tokens for tokens that are not special")
    # Saved training settings, which would cut, pad or randomly split a prompt.
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        notice("The tokenizer's BPE dropout is for training, so it is turned off.")
        backend.model.dropout = None
    _notify_ignored_bos_eos(files, tokenizer)
    _notify_ignored_settings(files, tokenizer)
    return tokenizer


def cleans_up_spaces(tokenizer: Any) -> bool:
    """Whether its `decode` removes spaces before punctuation. For BPE it ignores the setting."""
    insists = tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    return bool(tokenizer.clean_up_tokenization_spaces and (insists or not is_bpe))


def _built(files: TokenizerFiles, config: dict[str, Any]) -> Any:
    source = files.origin.source
    try:
        with TemporaryDirectory() as name, quiet_transformers():
            files.copy_to(Path(name))
            (Path(name) / CONFIG).write_text(json.dumps(config))
            try:
                parsed = AutoConfig.from_pretrained(name, trust_remote_code=False)
            except (ValueError, OSError):  # a family that transformers lacks
                parsed = PreTrainedConfig.from_pretrained(name)
            # It knows some hub ids whose files name the wrong class of tokenizer.
            parsed.name_or_path = source.location
            tokenizer = AutoTokenizer.from_pretrained(
                name, config=parsed, trust_remote_code=False, mistral_format=False
            )
            if tokenizer.is_fast:  # fails if a part of it is Python code
                tokenizer.backend_tokenizer.to_str()
            return tokenizer
    except Exception as error:  # the tokenizers library raises bare Exceptions
        message = f"Cannot read the tokenizer of {source.location}: {summary(error)}"
        if any(name.endswith(".model") for name in files.paths) and not find_spec("sentencepiece"):
            message += f" With no {TOKENIZER}, it may need `pip install sentencepiece`."
        raise EdgellmError(message) from error


def _has_plain_control_tokens(tokenizer: Any) -> bool:
    control = tokenizer.chat_control_tokens
    control = str(tokenizer.chat_template) if control is None else control
    added = tokenizer.added_tokens_decoder.values()
    return any(not t.special and t.content.strip() and t.content in control for t in added)


def _notify_ignored_bos_eos(files: TokenizerFiles, tokenizer: Any) -> None:
    probe = tokenizer.backend_tokenizer.encode("a")
    added = [t if on else None for t, on in zip(probe.ids, probe.special_tokens_mask, strict=True)]
    first, last = (added[0], added[-1]) if added else (None, None)
    adds = {
        "add_bos_token": first is not None and first == tokenizer.bos_token_id,
        "add_eos_token": last is not None and last == tokenizer.eos_token_id,
    }
    for key, happens in adds.items():
        if files.settings.get(key) not in (None, happens):
            notice(
                f"{key} in {SETTINGS} is ignored, as in transformers: the tokenizer adds "
                f"{'that' if happens else 'no such'} token to a raw prompt."
            )


def _notify_ignored_settings(files: TokenizerFiles, tokenizer: Any) -> None:
    """Where two files disagree, transformers follows one of them silently."""
    backend = tokenizer.backend_tokenizer
    both = {SETTINGS: files.settings, SPECIAL_TOKENS: files.read_json(SPECIAL_TOKENS)}
    for name, saved in both.items():
        for key in ("bos_token", "eos_token"):
            token, used = saved.get(key), tokenizer.special_tokens_map.get(key)
            token = token.get("content") if isinstance(token, dict) else token
            if token and token != used:
                notice(f"The {key} is {used!r}, as in transformers, and not {name}'s {token!r}.")
    if missing := [t for t in files.read_json(ADDED_TOKENS) if backend.token_to_id(t) is None]:
        notice(
            f"{ADDED_TOKENS} is ignored, as in transformers, since {SETTINGS} lists the added "
            f"tokens. So {missing[0]!r} is not a token."
        )
    if files.settings.get("auto_map"):
        notice(f"The checkpoint's tokenizer code is not run. {type(tokenizer).__name__} is used.")
    if getattr(backend, "fix_mistral_regex", None) is False:
        notice(
            "transformers warns that this Mistral tokenizer may split text wrongly. To use its "
            f"correction, set fix_mistral_regex to true in {SETTINGS}."
        )
