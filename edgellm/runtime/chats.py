"""A chat as token ids, in which no message can end its turn or start another."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from edgellm.bundle.manifest import CHAT_TEMPLATE
from edgellm.errors import EdgellmError
from edgellm.runtime.chat_template import ChatTemplate

if TYPE_CHECKING:
    from edgellm.runtime.text import Text

Message = Mapping[str, Any]


class Chats:
    def __init__(self, text: "Text", files: Mapping[str, bytes], variables: dict[str, str]) -> None:
        self._text, self._variables = text, variables
        self._template_source = files.get(CHAT_TEMPLATE)
        self._literals: dict[bool, Tokenizer] = {}

    def encode(
        self, messages: Iterable[Message], tools: Sequence[Message] | None = None
    ) -> list[int]:
        """The prompt for the assistant's next turn. The template alone supplies any BOS."""
        messages = checked_messages(messages)
        # Spellings of special tokens wear a mask through the template, and then become plain text.
        mask = secrets.token_hex(8)
        spelled = re.compile("|".join(map(re.escape, self._text.special.values())) or "(?!)")

        def masked(value: Any) -> Any:
            if isinstance(value, str):
                return spelled.sub(lambda s: s[0][0] + mask + s[0][1:], value)
            if isinstance(value, Mapping):
                return {masked(key): masked(item) for key, item in value.items()}
            return list(map(masked, value)) if isinstance(value, list | tuple) else value

        # What the assistant wrote itself may hold special tokens.
        own = [{"content": m["content"]} if m["role"] == "assistant" else {} for m in messages]
        try:
            messages, tools = masked(messages), masked(tools)
        except RecursionError as error:
            raise EdgellmError("A message or a tool is nested too deeply.") from error
        messages = [message | kept for message, kept in zip(messages, own, strict=True)]
        prompt = self._template.render(messages, tools)
        self._text.check_fits(prompt)
        if mask not in prompt:
            return self._text.encode(prompt, add_special_tokens=False)
        return self._encode_masked(prompt, mask)

    def _encode_masked(self, prompt: str, mask: str) -> list[int]:
        encoding = self._text.encode_with_offsets(prompt)
        tokens = [*zip(encoding.ids, encoding.offsets, strict=True), (-1, (len(prompt), 0))]
        ids: list[int] = []
        run: list[int] = []
        start = 0
        for token, (begin, end) in tokens:
            if token >= 0 and token not in self._text.special:
                run.append(token)
                continue
            between = prompt[start:begin]
            if mask in between:
                literal = self._literal(at_start=start == 0)
                run = literal.encode(between.replace(mask, ""), add_special_tokens=False).ids
            ids += [*run, token]
            run, start = [], end
        return ids[:-1]

    def _literal(self, *, at_start: bool) -> Tokenizer:
        """The tokenizer without special tokens, for a part of a prompt."""
        if at_start not in self._literals:
            definition = self._text.definition
            if not at_start:  # some tokenizers put a space before a whole text, and only there
                definition = definition.replace(
                    '"prepend_scheme":"first"', '"prepend_scheme":"never"'
                )
            tokenizer = Tokenizer.from_str(definition)
            tokenizer.encode_special_tokens = True
            self._literals[at_start] = tokenizer
        return self._literals[at_start]

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise EdgellmError(
                "This model has no chat template. Give it a raw prompt (`edgellm run --raw`, or "
                "`generate`), or use its instruction-tuned version."
            )
        return ChatTemplate(self._template_source.decode(), self._variables)


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    listed = isinstance(messages, Iterable) and not isinstance(messages, str | Mapping)
    messages = list(messages) if listed else []
    if not messages:
        raise EdgellmError(
            'A chat is a list of one or more {"role": ..., "content": ...} messages.'
        )
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise EdgellmError(f"Message {number} needs a string as its {key!r}.")
    return [dict(message) for message in messages]
