"""Cutting text into the passages that drift is measured on."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from edgellm.bundle.manifest import TOKENIZER
from edgellm.data.files import read_documents
from edgellm.data.json_rows import looks_like_json
from edgellm.data.layouts import Document
from edgellm.data.tokens import RenderedChat, Renderer, cut
from edgellm.errors import EdgellmError, notice
from edgellm.runtime.model import Model
from edgellm.text_files import read_text

PASSAGE_TOKENS = 512
TEXTS_PER_CHUNK = 4  # chats, or an encoder's texts
_PROMPT_TOKENS = 32
# Far above any tokenizer's average, so that a long text need not be tokenized whole.
CHARACTERS_PER_TOKEN = 32
_LEAST_TOKENS = 3  # one of context, one to score, and its target


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    prompt: list[int]  # for greedy text
    is_chat: bool = False


def _characters_needed(chunks: int) -> int:
    return chunks * PASSAGE_TOKENS * CHARACTERS_PER_TOKEN


def default_text() -> str:
    return Path(__file__).with_name("default_text.txt").read_text("utf-8")


def read_text_file(path: Path, chunks: int) -> str:
    """As much of the file as `chunks` passages can use."""
    return read_text(path, _characters_needed(chunks))


def documents_of(text: str | os.PathLike[str] | None, chunks: int) -> list[Document]:
    if text is None:
        return [default_text()]
    if isinstance(text, os.PathLike):
        return read_documents(Path(text).expanduser(), _characters_needed(chunks))
    if not isinstance(text, str):
        raise EdgellmError(f"text must be a string or a file's Path, not {type(text).__name__}.")
    with suppress(OSError, RuntimeError):  # most texts are too long for a file's name
        if Path(text).suffix and Path(text).expanduser().is_file():
            raise EdgellmError(f"A string is the text itself. For the file, give Path({text!r}).")
    if looks_like_json(text):
        notice("The text is scored as it is, JSON syntax included. A Path is read as records.")
    return [text[: _characters_needed(chunks)]]


def choose_passages(model: Model, documents: list[Document], chunks: int) -> list[Passage]:
    """From the start, as many tokens as `chunks` whole passages have."""
    if TOKENIZER not in (files := model.bundle.text_files()):
        raise EdgellmError("The bundle has no tokenizer, which drift needs. Export it with one.")
    renderer = Renderer(files, model.manifest.special_tokens)
    context = model.manifest.context
    selected: list[Passage] = []
    room = chunks * min(PASSAGE_TOKENS, context)
    longest = 0
    for passage in _passages(renderer, documents, context, chunks):
        longest = max(longest, len(passage.ids))
        if len(passage.ids) > room:
            break
        if len(passage.ids) >= _LEAST_TOKENS:
            selected.append(passage)
            room -= len(passage.ids)
        if room < _LEAST_TOKENS or len(selected) == chunks * TEXTS_PER_CHUNK:
            break
    renderer.report_refusals()
    if not selected:
        raise EdgellmError(f"The text has only {longest} tokens. Give at least a sentence.")
    return selected


def passages(model: Model, text: str, chunks: int) -> list[list[int]]:
    """Up to `chunks` consecutive passages, each starting with BOS if prompts do."""
    return [passage.ids for passage in choose_passages(model, [text], chunks)][:chunks]


def _passages(
    renderer: Renderer, documents: list[Document], context: int, chunks: int
) -> Iterator[Passage]:
    """Texts are concatenated. A chat has a passage to itself, as it would in use."""
    for is_text, run in groupby(renderer.render(documents), lambda part: isinstance(part, str)):
        if not is_text:
            yield from (_of_chat(renderer, c, context) for c in run if isinstance(c, RenderedChat))
            continue
        joined = "\n\n".join(map(str, run))[: _characters_needed(chunks)].strip()
        ids = renderer.text.encode(joined, add_special_tokens=False)
        for part in cut(ids, min(PASSAGE_TOKENS, context), renderer.text.start_ids())[:chunks]:
            yield Passage(part, part[: min(_PROMPT_TOKENS, len(part) // 2)])


def _of_chat(renderer: Renderer, rendered: RenderedChat, context: int) -> Passage:
    try:
        prompt = renderer.chats.encode(rendered.chat.prompt, rendered.chat.tools)
    except EdgellmError:  # some templates want a user's turn before they open the assistant's
        prompt = rendered.ids[: len(rendered.ids) // 2]
    # A quarter of a short context is left for the greedy reply.
    return Passage(_end_of(rendered.ids, context), _end_of(prompt, context * 3 // 4), is_chat=True)


def _end_of(ids: list[int], room: int) -> list[int]:
    """Long chats often start alike, with a system prompt. The first token may be BOS, and stays."""
    return ids[:1] + ids[max(1, len(ids) - min(PASSAGE_TOKENS, room) + 1) :]


def first_scored(passage: list[int]) -> int:
    """Only the second half is scored, so that every prediction has some context."""
    return len(passage) // 2
