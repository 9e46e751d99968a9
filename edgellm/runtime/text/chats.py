"""A chat as token ids, in which no message can end its turn or start another."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from edgellm.bundle.manifest import CHAT_TEMPLATE
from edgellm.errors import EdgellmError, notice
from edgellm.runtime.text.chat_template import ChatTemplates
from edgellm.runtime.text.masking import SpecialTokenMask
from edgellm.runtime.text.messages import Message, Messages, checked_messages, checked_tools
from edgellm.runtime.text.tokenizer import TextTokenizer
from edgellm.runtime.text.tool_prompt import in_plain_messages, writes_json_calls

_FILLER = "\ue000"  # a character of no script, so that it differs from any reply
_MOST_CALL_MARKUP = 64  # characters after a call's arguments


@dataclass(frozen=True)
class Transcript:
    ids: list[int]
    assistant_mask: list[bool]  # the assistant's text and calls, and the tokens that end its turns


class ChatTokenizer:
    def __init__(
        self, text: TextTokenizer, files: Mapping[str, bytes], special_tokens: Mapping[str, str]
    ) -> None:
        """`files` has any chat templates, by their names in a bundle."""
        self._text = text
        self._mask = SpecialTokenMask(text)
        self._templates = ChatTemplates(files, special_tokens)
        self._writes_json_calls = cache(partial(writes_json_calls, self._templates))
        self.has_template = CHAT_TEMPLATE in files
        self._told_of_tools = False

    def with_json_calls(self, messages: Messages, tools: Messages) -> tuple[Messages, Messages]:
        """The messages and tools to encode, so that `parse_calls` can read the model's calls."""
        uses_tools = tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        if uses_tools and not self._writes_json_calls(bool(tools)):
            return in_plain_messages(messages, tools), []
        return messages, tools

    def encode(
        self,
        messages: Iterable[Message],
        tools: Messages | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """By default, the prompt for the assistant's next turn. The template supplies any BOS."""
        prompt, _, _ = self._render(messages, tools, add_generation_prompt)
        return self._mask.encode(prompt)

    def transcript(self, messages: Iterable[Message], tools: Messages | None = None) -> Transcript:
        """A finished chat. It is rendered once more for each turn of the assistant."""
        prompt, messages, tools = self._render(messages, tools, False)
        whole = self._mask.unmasked(prompt)
        tokens = self._mask.encode_with_offsets(prompt)
        ends = [end for _, _, end in tokens]
        assistant_mask = [False] * len(tokens)
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start, end = self._span(messages, tools, index, whole)
            for at in range(bisect_right(ends, start), len(tokens)):
                token, begin, finish = tokens[at]
                # The end of the turn follows, after any spaces or the markup that closes a call.
                closes = begin >= end and token in self._text.special
                closes_call = "tool_calls" in message and begin < end + _MOST_CALL_MARKUP
                is_markup = closes_call or not whole[begin:finish].strip()
                assistant_mask[at] |= begin < end or closes or is_markup
                if closes or not assistant_mask[at]:
                    break
        return Transcript([token for token, _, _ in tokens], assistant_mask)

    def _span(self, messages: Messages, tools: Any, index: int, whole: str) -> tuple[int, int]:
        """The characters that change when this turn says something else."""
        message = messages[index]

        def changed_by(**changes: Any) -> tuple[int, int]:
            edited = [*messages[:index], {**message, **changes}, *messages[index + 1 :]]
            changed = self._mask.unmasked(self._templates.render(edited, tools, False))
            if changed == whole:  # the template leaves it out
                return len(whole), 0
            start = _common_prefix_length(whole, changed)
            suffix = _common_prefix_length(whole[start:][::-1], changed[start:][::-1])
            return start, len(whole) - suffix

        start, end = changed_by(content=_FILLER)
        if calls := message.get("tool_calls"):
            filler = {"arguments": {_FILLER: _FILLER}}
            first, last = changed_by(
                tool_calls=[c | {"function": c["function"] | filler} for c in calls]
            )
            return min(start, first), last or end
        return start, end

    def _render(
        self, given: Any, tools: Any, add_generation_prompt: bool
    ) -> tuple[str, Messages, Messages | None]:
        """The prompt, and the messages and tools as the template got them."""
        messages: Messages = checked_messages(given)
        tools = checked_tools(tools)
        try:
            self._check_size(messages, tools)
            tools = self._mask.masked(tools)
            # What the assistant wrote itself may hold special tokens.
            messages = [
                self._mask.masked(m)
                | ({"content": m["content"]} if m["role"] == "assistant" else {})
                for m in messages
            ]
        except RecursionError as error:
            raise EdgellmError("A message or a tool is nested too deeply.") from error
        prompt = self._templates.render(messages, tools, add_generation_prompt)
        if tools and self._drops_tools(messages, prompt, add_generation_prompt):
            if not self._told_of_tools:
                notice(
                    "The model's chat template has no place for tools, so they are described in "
                    "the system message."
                )
            self._told_of_tools = True
            messages = in_plain_messages(messages, tools)
            tools = None
            prompt = self._templates.render(messages, tools, add_generation_prompt)
        self._text.check_fits(self._mask.unmasked(prompt))
        return prompt, messages, tools

    def _check_size(self, messages: Messages, tools: object) -> None:
        """Before masking and rendering, which take several times a chat's size."""
        self._text.check_characters("".join(_strings([messages, tools])))
        # A template may leave out earlier reasoning, so a reply's tokens are counted afterwards.
        reply = dict.fromkeys(("content", "reasoning_content", "thinking"))
        shown = [{**m, **reply} if m["role"] == "assistant" else m for m in messages]
        self._text.check_fits("".join(_strings([shown, tools])))

    def _drops_tools(self, messages: Messages, prompt: str, add_generation_prompt: bool) -> bool:
        with suppress(EdgellmError):  # a template that fails without tools reads them
            return prompt == self._templates.render(messages, None, add_generation_prompt)
        return False


def _common_prefix_length(first: str, second: str) -> int:
    return bisect_left(
        range(len(first)), True, key=lambda at: not second.startswith(first[: at + 1])
    )


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
