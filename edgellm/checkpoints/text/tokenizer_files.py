"""Gathering the files that transformers would read for a tokenizer and its chat templates."""

import json
from codecs import BOM_UTF8
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.tokenization_utils_base import get_fast_tokenizer_file

from edgellm.bundle.manifest import CHAT_TEMPLATE, TOKENIZER
from edgellm.bundle.templates import TOOL_USE
from edgellm.checkpoints.files import Files, read_json
from edgellm.checkpoints.validation import bad_value
from edgellm.errors import notice

SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
# These matter only where there is no tokenizer.json.
_VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *("vocab.txt", "vocab.json", "tekken.json", "tiktoken.model"),
)


class TokenizerFiles:
    """A base model's files, overridden by any that were saved with its adapter."""

    def __init__(self, base: Files, adapter: Files | None) -> None:
        self.origin = base
        tuned = _Saved(adapter) if adapter and adapter.source != base.source else None
        if adapter and tuned and tuned.vocabulary:
            # It has the tokens, template and stop token that the adapter was trained on.
            self.origin, saved, tuned = adapter, tuned, None
            if not saved.has_template and _Saved(base).has_template:
                notice(
                    "The adapter's tokenizer has no chat template, so the bundle has none. To use "
                    f"the base model's, copy it into the adapter's folder as {CHAT_TEMPLATE}."
                )
        else:
            saved = _Saved(base)
        self.has_vocabulary = bool(saved.vocabulary)
        self.settings = saved.settings
        self.paths = saved.vocabulary | saved.tokens | saved.templates
        if tuned and (tuned.settings or tuned.tokens or tuned.templates):
            self._overlay(saved, tuned)

    def _overlay(self, base: "_Saved", tuned: "_Saved") -> None:
        names = [*[SETTINGS] * bool(tuned.settings), *tuned.tokens, *tuned.templates]
        notice(
            f"The adapter has {', '.join(names)} but no vocabulary, so the rest of its tokenizer "
            "is the base model's."
        )
        templates = base.templates
        if tuned.has_template:
            templates = tuned.templates
            self.settings.pop("chat_template", None)
        # transformers reads the older files of tokens only where this key is absent.
        if tuned.tokens and TOKENIZER in base.vocabulary:
            self.settings.pop("added_tokens_decoder", None)
        tokens = {} if "added_tokens_decoder" in tuned.settings else base.tokens
        self.settings |= tuned.settings
        self.paths = base.vocabulary | tokens | tuned.tokens | templates

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.paths[name]) if name in self.paths else {}

    def copy_to(self, folder: Path) -> None:
        """Without byte-order marks, which transformers cannot read."""
        (folder / NAMED_TEMPLATES).mkdir()
        for name, path in self.paths.items():
            (folder / name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
        # The file that this key chose is now tokenizer.json.
        settings = {k: v for k, v in self.settings.items() if k != "fast_tokenizer_files"}
        (folder / SETTINGS).write_text(json.dumps(settings))


class _Saved:
    """One folder's files, by name."""

    def __init__(self, files: Files) -> None:
        self.settings = files.read_json(SETTINGS) or {}
        path = files.find(_serialized_name(self.settings))
        self.vocabulary = {TOKENIZER: path} if path else _found(files, *_VOCABULARIES)
        if self.vocabulary and not path:
            self.vocabulary |= _found(files, "merges.txt")
        if self.vocabulary.keys() == {"vocab.json"}:  # a tokenizer's would come with merges
            self.vocabulary = {}
        self.tokens = _found(files, SPECIAL_TOKENS, ADDED_TOKENS)
        # Not every hub can list a folder, and no other name is ever chosen.
        named = {f"{TOOL_USE}.jinja"}
        if files.source.kind == "folder" and (path := files.find(SETTINGS)):
            named |= {file.name for file in (path.parent / NAMED_TEMPLATES).glob("*.jinja")}
        nested = (f"{NAMED_TEMPLATES}/{name}" for name in sorted(named))
        self.templates = _found(files, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, *nested)
        self.has_template = bool(self.templates or self.settings.get("chat_template"))


def _found(files: Files, *names: str) -> dict[str, Path]:
    return {name: path for name in names if (path := files.find(name))}


def _serialized_name(settings: dict[str, Any]) -> str:
    """A checkpoint may have a tokenizer.json for each version of transformers."""
    try:
        name = get_fast_tokenizer_file(settings.get("fast_tokenizer_files") or [])
    except (TypeError, ValueError):
        name = ""
    if not name or PurePosixPath(name).name != name:
        cause = "fast_tokenizer_files must list files beside it, such as tokenizer.4.0.0.json"
        raise bad_value(SETTINGS, cause)
    return name
