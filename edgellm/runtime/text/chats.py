"""A chat as token ids, in which no message can end its turn or start another."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from edgellm.bundle.manifest import CHAT_TEMPLATE
from edgellm.errors import EdgellmError, notice
from edgellm.runtime.text.chat_template import ChatTemplates
from edgellm.runtime.text.masking import SpecialTokenMask
from edgellm.runtime.text.messages import Message, checked_messages, checked_tools
from edgellm.runtime.text.tool_prompt import in_plain_messages

if TYPE_CHECKING:
    from edgellm.runtime.text.tokenizer import Text

_FILLER = "\ue000"  # a character of no script, so that it differs from any reply
_MOST_CALL_MARKUP = 64  # characters after a call's arguments


@dataclass(frozen=True)
class Transcript:
    ids: list[int]
    assistant_mask: list[bool]  # the assistant's text and calls, and the tokens that end its turns


@dataclass(frozen=True)
class _Rendered:
    messages: Sequence[Message]
    tools: Sequence[Message] | None
    prompt: str


class Chats:
    def __init__(self, text: "Text", files: Mapping[str, bytes], variables: dict[str, str]) -> None:
        self._text, self._mask = text, SpecialTokenMask(text)
        self.templates = ChatTemplates(files, variables)
        self.has_template = CHAT_TEMPLATE in files
        self._told_of_tools = False

    def encode(
        self,
        messages: Iterable[Message],
        tools: Sequence[Message] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """By default, the prompt for the assistant's next turn. The template supplies any BOS."""
        return self._mask.encode(self._render(messages, tools, add_generation_prompt).prompt)

    def transcript(
        self, messages: Iterable[Message], tools: Sequence[Message] | None = None
    ) -> Transcript:
        """A finished chat. It is rendered once more for each turn of the assistant."""
        chat = self._render(messages, tools, False)
        whole, tokens = (
            self._mask.taken_off(chat.prompt),
            self._mask.encode_with_offsets(chat.prompt),
        )
        ends, written = [end for _, _, end in tokens], [False] * len(tokens)
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            start, end = self._span_of(chat, index, whole)
            for at in range(bisect_right(ends, start), len(tokens)):
                token, begin, finish = tokens[at]
                # The end of the turn follows, after any spaces or the markup that closes a call.
                closes = begin >= end and token in self._text.special
                closes_call = "tool_calls" in message and begin < end + _MOST_CALL_MARKUP
                is_markup = closes_call or not whole[begin:finish].strip()
                written[at] |= begin < end or closes or is_markup
                if closes or not written[at]:
                    break
        return Transcript([token for token, _, _ in tokens], written)

    def _span_of(self, chat: _Rendered, index: int, whole: str) -> tuple[int, int]:
        """The characters that change when this turn says something else."""
        message = chat.messages[index]

        def changed_by(**changes: Any) -> tuple[int, int]:
            messages = [*chat.messages[:index], {**message, **changes}, *chat.messages[index + 1 :]]
            changed = self._mask.taken_off(self.templates.render(messages, chat.tools, False))
            if changed == whole:  # the template leaves it out
                return len(whole), 0
            start = _shared_start(whole, changed)
            return start, len(whole) - _shared_start(whole[start:][::-1], changed[start:][::-1])

        start, end = changed_by(content=_FILLER)
        if calls := message.get("tool_calls"):
            filler = {"arguments": {_FILLER: _FILLER}}
            first, last = changed_by(
                tool_calls=[c | {"function": c["function"] | filler} for c in calls]
            )
            return min(start, first), last or end
        return start, end

    def _render(self, given: Any, tools: Any, add_generation_prompt: bool) -> _Rendered:
        messages, tools = checked_messages(given), checked_tools(tools)
        try:
            self._check_size(messages, tools)
            tools = self._mask.put_on(tools)
            # What the assistant wrote itself may hold special tokens.
            messages = [
                self._mask.put_on(m)
                | ({"content": m["content"]} if m["role"] == "assistant" else {})
                for m in messages
            ]
        except RecursionError as error:
            raise EdgellmError("A message or a tool is nested too deeply.") from error
        prompt = self.templates.render(messages, tools, add_generation_prompt)
        if tools and self._drops_tools(messages, prompt, add_generation_prompt):
            if not self._told_of_tools:
                notice(
                    "The model's chat template has no place for tools, so they are described in "
                    "the system message."
                )
            self._told_of_tools = True
            messages, tools = in_plain_messages(messages, tools), None
            prompt = self.templates.render(messages, tools, add_generation_prompt)
        self._text.check_fits(self._mask.taken_off(prompt))
        return _Rendered(messages, tools, prompt)

    def _check_size(self, messages: Sequence[Message], tools: object) -> None:
        """Before masking and rendering, which take several times a chat's size."""
        self._text.check_characters("".join(_strings([messages, tools])))
        # A template may leave out earlier reasoning, so a reply's tokens are counted afterwards.
        reply = dict.fromkeys(("content", "reasoning_content", "thinking"))
        shown = [{**m, **reply} if m["role"] == "assistant" else m for m in messages]
        self._text.check_fits("".join(_strings([shown, tools])))

    def _drops_tools(
        self, messages: Sequence[Message], prompt: str, add_generation_prompt: bool
    ) -> bool:
        with suppress(EdgellmError):  # a template that fails without tools reads them
            return prompt == self.templates.render(messages, None, add_generation_prompt)
        return False


def _shared_start(first: str, second: str) -> int:
    """The length of their common prefix."""
    return bisect_left(
        range(len(first)), True, key=lambda at: not second.startswith(first[: at + 1])
    )


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
