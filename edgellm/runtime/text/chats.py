"""A chat as token ids, in which no message can end its turn or start another."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from edgellm.bundle.manifest import CHAT_TEMPLATE
from edgellm.errors import EdgellmError, notice
from edgellm.runtime.text.chat_template import ChatTemplates
from edgellm.runtime.text.masking import SpecialTokenMask
from edgellm.runtime.text.messages import Message, Messages, checked_messages, checked_tools
from edgellm.runtime.text.tokenizer import TextTokenizer
from edgellm.runtime.text.tool_prompt import in_plain_messages, writes_json_calls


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
        messages, tools = self._masked(checked_messages(messages), checked_tools(tools))
        prompt = self._templates.render(messages, tools, add_generation_prompt)
        if tools and self._drops_tools(messages, prompt, add_generation_prompt):
            if not self._told_of_tools:
                notice(
                    "The model's chat template has no place for tools, so they are described in "
                    "the system message."
                )
            self._told_of_tools = True
            messages = in_plain_messages(messages, tools)
            prompt = self._templates.render(messages, None, add_generation_prompt)
        self._text.check_fits(self._mask.unmasked(prompt))
        return self._mask.encode(prompt)

    def _masked(self, messages: Messages, tools: Messages | None) -> tuple[Messages, Any]:
        try:
            self._check_size(messages, tools)
            # What the assistant wrote itself may hold special tokens.
            messages = [
                self._mask.masked(m)
                | ({"content": m["content"]} if m["role"] == "assistant" else {})
                for m in messages
            ]
            return messages, self._mask.masked(tools)
        except RecursionError as error:
            raise EdgellmError("A message or a tool is nested too deeply.") from error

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


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
