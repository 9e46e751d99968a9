"""Texts and chats as token ids."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from edgellm.bundle.manifest import TOKENIZER
from edgellm.data.files import MOST_CHARACTERS
from edgellm.data.layouts import Chat, Document
from edgellm.errors import EdgellmError, notice
from edgellm.runtime.text.chats import ChatTokenizer
from edgellm.runtime.text.tokenizer import TextTokenizer


@dataclass(frozen=True)
class RenderedChat:
    chat: Chat
    ids: list[int]  # of the finished conversation


class Renderer:
    """Puts chats through the model's template, and skips those that it refuses."""

    def __init__(self, files: Mapping[str, bytes], special_tokens: dict[str, str]) -> None:
        # Not held to the model's context, since passages are cut from the ids afterwards.
        self.text = TextTokenizer(files[TOKENIZER], MOST_CHARACTERS)
        self.chats = ChatTokenizer(self.text, files, special_tokens)
        self._rendered = 0
        self._refusals: list[str] = []

    def render(self, documents: Iterable[Document]) -> Iterator[str | RenderedChat]:
        for document in documents:
            if isinstance(document, str):
                yield document
            elif not self.chats.has_template or self._is_formatted(document):
                yield document.text
            elif ids := self._ids(document):
                yield RenderedChat(document, ids)

    def report_refusals(self) -> None:
        if not self._refusals:
            return
        if not self._rendered:
            raise EdgellmError(f"None of the chats can be used. {self._refusals[0]}")
        refused = len(self._refusals)
        notice(f"Skipped {refused:,} of {refused + self._rendered:,} chats. {self._refusals[0]}")

    def _is_formatted(self, chat: Chat) -> bool:
        """Some data sets' prompts have been through the template already."""
        return (chat.joined or "").startswith(tuple(self.text.special.values()))

    def _ids(self, chat: Chat) -> list[int] | None:
        try:
            ids = self.chats.encode(chat.messages, chat.tools, add_generation_prompt=False)
        except EdgellmError as error:
            self._refusals.append(f"The first is on line {chat.line}: {error}")
            return None
        self._rendered += 1
        return ids


def cut(ids: list[int], length: int, start: list[int]) -> list[list[int]]:
    """Consecutive passages of up to `length` tokens, each of which has `start` before it once."""
    size = max(1, length - len(start))
    parts = (ids[at : at + size] for at in range(0, len(ids), size))
    return [part if part[: len(start)] == start else start + part for part in parts]
