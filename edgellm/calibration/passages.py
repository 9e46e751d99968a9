"""The token ids that calibration runs on."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgellm.bundle.manifest import CHAT_TEMPLATE, TOKENIZER
from edgellm.errors import EdgellmError
from edgellm.models.original import Original
from edgellm.runtime.chats import checked_messages
from edgellm.runtime.text import Text
from edgellm.text_files import read_text

PASSAGE_TOKENS = 256
MOST_TOKENS = 16_384
# With fewer, rounding would fit the text at hand and harm all other text.
LEAST_TOKENS = 8_192
MOST_CHARACTERS = 4 << 20
_BUILT_IN = [Path(__file__).with_name(name) for name in ("default_text.txt", "default_chats.jsonl")]

Document = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Passages:
    ids: list[list[int]]
    origin: str

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))


def read_documents(path: Path) -> list[Document]:
    """A text file is one document. Each line of a JSONL file is a chat or a text."""
    text = read_text(path, MOST_CHARACTERS)
    if not text.strip():
        raise EdgellmError(f"{path} is empty. Give some text, or leave out --calibration.")
    if path.suffix.lower() not in {".jsonl", ".ndjson", ".json"}:
        return [text.strip()]
    lines = text.split("\n")
    if len(text) == MOST_CHARACTERS and len(lines) > 1:
        lines.pop()  # it was cut short
    return [
        _document(line, f"Line {n} of {path}") for n, line in enumerate(lines, 1) if line.strip()
    ]


def _document(line: str, place: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise EdgellmError(
            f"{place} is not JSON ({error}). Put one object on each line."
        ) from error
    if (
        isinstance(record, dict)
        and "messages" not in record
        and isinstance(record.get("text"), str)
    ):
        return record["text"]
    try:
        return checked_messages(record.get("messages") if isinstance(record, dict) else record)
    except EdgellmError as error:
        raise EdgellmError(f'{place} has no "text", and no sound "messages". {error}') from error


def choose_passages(original: Original, documents: list[Document] | None) -> Passages:
    model, files, rng = original.model, original.text.files, random.Random(0)
    length = min(PASSAGE_TOKENS, model.context)
    if TOKENIZER not in files:
        if documents:
            raise EdgellmError("The checkpoint has no tokenizer, so it cannot read --calibration.")
        draws = (
            rng.choices(range(model.vocab_size), k=length) for _ in range(0, LEAST_TOKENS, length)
        )
        return Passages(list(draws), "random ids, as there is no tokenizer")

    template = files.get(CHAT_TEMPLATE)
    text = Text(files, original.text.special_tokens, MOST_CHARACTERS)

    def cut(documents: list[Document], *, own: bool) -> list[list[int]]:
        start = text.start_ids()[: length - 1]
        ids = [i for i in _tokens(text, documents, bool(template), own) if i < model.vocab_size]
        # Only a decoder's text goes on past a passage.
        end = [] if model.task == "text-generation" else text.encode("")[len(start) :]
        size = max(1, length - len(start) - len(end))
        parts = [start + ids[at : at + size] + end for at in range(0, len(ids), size)]
        return rng.sample(parts, min(len(parts), MOST_TOKENS // length))

    chosen = cut(documents or [], own=True)
    if sum(map(len, chosen)) >= LEAST_TOKENS:
        return Passages(chosen, "your text")
    built_in = cut([d for path in _BUILT_IN for d in read_documents(path)], own=False)
    origin = "your text and the built-in one" if documents else "the built-in text"
    return Passages((chosen + built_in)[: MOST_TOKENS // length], origin)


def _tokens(text: Text, documents: list[Document], templated: bool, own: bool) -> Iterator[int]:
    for document in documents:
        if not isinstance(document, str):
            try:
                if templated:
                    yield from text.encode_chat(document)
                    continue
            except EdgellmError:
                # A template may refuse a role that a built-in chat has.
                if own:
                    raise
            document = "\n".join(f"{turn['role']}: {turn['content']}" for turn in document)
        yield from text.encode(f"{document}\n\n", add_special_tokens=False)
