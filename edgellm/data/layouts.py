"""One record of a data set, in any of the usual layouts, as a text or a chat."""

import json
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from edgellm.errors import EdgellmError
from edgellm.runtime.text.messages import Message, checked_messages, checked_tools

# The names of each field, in the order of preference.
_MESSAGES = ("messages", "conversations", "conversation", "chat")
_PROMPT = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_CONTEXT = ("input", "context")
_REPLY = ("completion", "chosen", "output", "response", "solution", "answer", "target", "targets")
_SYSTEM = ("system", "system_prompt")
_OTHER_TEXT = ("content", "body", "document", "article", "passage", "sentence", "review", "code")
_FIELDS = {*_MESSAGES, "text", *_PROMPT, "chosen", *_OTHER_TEXT}

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("ai", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "developer": "system",
}
_LAYOUTS = (
    'A record needs "text", "messages", "conversations", "prompt" and "completion", "instruction" '
    'and "output", "question" and "answer", or "chosen". Rename a field to one of those.'
)
_KEYS_SHOWN = 12


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Message] | None = None
    line: int = 0
    joined: str | None = None  # a prompt and its completion as one text

    @property
    def text(self) -> str:
        """For a model with no chat template."""
        return self.joined or "\n".join(f"{m['role']}: {m['content']}" for m in self.messages)

    @property
    def prompt(self) -> list[dict[str, Any]]:
        """The messages before the assistant's last turn."""
        turns = [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]
        return self.messages[: max(turns, default=0) or None]


Document = str | Chat


def is_message(value: Any) -> bool:
    keys = set(value) if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def is_record(value: Any) -> bool:
    """Whether it has a layout that we know, and is more than one message."""
    if isinstance(value, list):
        return bool(value) and is_message(value[0])
    return isinstance(value, dict) and not is_message(value) and has_layout(value)


def has_layout(keys: Iterable[str]) -> bool:
    return any(_name(key) in _FIELDS for key in keys)


def unknown_layout(keys: Sequence[str]) -> str:
    shown = ", ".join(f"{key!r:.40}" for key in keys[:_KEYS_SHOWN])
    more = " and others" if len(keys) > _KEYS_SHOWN else ""
    return f"Its fields are {shown}{more}. {_LAYOUTS}"


def _name(key: str) -> str:
    return key.strip().lower()


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas writes a missing value as NaN.
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value))


class Record:
    def __init__(self, value: Any, line: int) -> None:
        self._line = line
        if isinstance(value, int | float):
            raise EdgellmError(f"It holds {value!r:.40}, which is neither a text nor a record.")
        if not isinstance(value, dict):
            value = {"messages" if isinstance(value, list) else "text": value}
        self.keys = tuple(value)
        self._values = {_name(key): item for key, item in value.items() if not _is_empty(item)}
        self.used: list[str] = []

    @property
    def has_unused_fields(self) -> bool:
        return not self._values.keys() <= set(self.used)

    def document(self) -> Document | None:
        """None if it has no text in a field that we know."""
        if name := self._first(_MESSAGES):
            return self._conversation(name)
        if name := self._first(("text",)):
            return self._text(name)
        prompt, reply = self._first(_PROMPT), self._first(_REPLY)
        if prompt and reply:
            return self._exchange(prompt, reply)
        if name := self._first(_OTHER_TEXT):
            return self._text(name)
        if reply:
            return self._conversation(reply)
        return self._exchange(prompt, None) if prompt else None

    def _first(self, names: tuple[str, ...]) -> str | None:
        return next((n for n in names if n in self._values and n not in self.used), None)

    def _take(self, name: str) -> Any:
        self.used.append(name)
        return self._values[name]

    def _text(self, name: str) -> str:
        value = self._take(name)
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            return "\n\n".join(value)
        if isinstance(value, list | dict):
            kind = "a list" if isinstance(value, list) else "an object"
            raise EdgellmError(
                f'Its "{name}" is {kind}, where text belongs. Save one record for each row, as '
                'pandas does with to_json(orient="records").'
            )
        return str(value)

    def _decoded(self, name: str) -> Any:
        """A table's cell, and many a data set's `tools`, holds a list as JSON text."""
        value = self._take(name)
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise EdgellmError(f'Its "{name}" is not a list, or a list in JSON.') from error

    def _turns(self, name: str, role: str) -> list[Any]:
        value = self._values[name]
        if is_message(value) or (isinstance(value, list) and is_record(value)):
            return _messages(self._take(name))
        return [{"role": role, "content": self._text(name)}]

    def _conversation(self, name: str) -> Document | None:
        value = self._values[name]
        holds_list = isinstance(value, str) and "".join(value[:40].split()).startswith("[{")
        if not isinstance(value, list | dict) and not (holds_list and name in _MESSAGES):
            return self._text(name)
        messages = _messages(self._decoded(name))
        # Some preference sets keep the turns that both replies share apart.
        if self._first(("chosen",)) and not any(map(_is_assistant, messages[-1:])):
            messages += self._turns("chosen", "assistant")
        return self._chat(messages)

    def _exchange(self, prompt: str, reply: str | None) -> Chat | None:
        asked = self._turns(prompt, "user")
        is_text = isinstance(self._values[prompt], str)
        if is_text and (context := self._first(_CONTEXT)):
            asked[0]["content"] += f"\n\n{self._text(context)}"
        answered = self._turns(reply, "assistant") if reply else []
        if len(answered) > 1 and not _is_assistant(answered[0]):
            asked = []  # the reply's list repeats the prompt
        joined = None
        if prompt == "prompt" and is_text and isinstance(self._values.get(reply or "", ""), str):
            joined = "".join(message["content"] for message in asked + answered)
        return self._chat(self._history() + asked + answered, joined)

    def _history(self) -> list[Any]:
        """Earlier turns, as messages or as pairs of a prompt and its reply."""
        history = self._decoded("history") if isinstance(self._values.get("history"), list) else []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            return _messages(history)
        return [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]

    def _chat(self, turns: list[Any], joined: str | None = None) -> Chat | None:
        if all(map(_says_nothing, turns)):
            return None
        messages = checked_messages(turns)
        _name_calls(messages)
        if (system := self._first(_SYSTEM)) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._text(system)})
        tools = checked_tools(self._decoded("tools")) if self._first(("tools",)) else None
        # ShareGPT lists bare functions.
        tools = tools and [
            {"type": "function", "function": tool} if "type" not in tool else tool for tool in tools
        ]
        return Chat(messages, tools, self._line, joined)


def _name_calls(messages: list[dict[str, Any]]) -> None:
    """ShareGPT's calls have no ids, and Mistral's templates need ones of nine characters."""
    unanswered: deque[str] = deque()
    numbers = count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            if "id" not in call:
                call["id"] = f"{next(numbers):09}"
                unanswered.append(call["id"])
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.popleft())


def _is_assistant(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def _says_nothing(message: Any) -> bool:
    return is_message(message) and all(_is_empty(message.get(k)) for k in ("content", "tool_calls"))


def _messages(value: Any) -> list[Any]:
    return [_message(item) for item in (value if isinstance(value, list) else [value])]


def _message(given: Any) -> Any:
    """With OpenAI's names. `checked_messages` refuses what is still wrong."""
    if not isinstance(given, dict):
        return given
    message = dict(given)
    for ours, other in (("role", "from"), ("content", "value"), ("content", "text")):
        if other in message and message.get(ours) is None:
            message[ours] = message.pop(other)
    if not isinstance(role := message.get("role"), str):
        return message
    if _name(role) == "function_call":
        try:
            calls = json.loads(message.pop("content", None))
        except (TypeError, ValueError, RecursionError) as error:
            raise EdgellmError("The value of its function_call is not JSON text.") from error
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if "content" in message and message["content"] is None:
        message["content"] = ""
    return message | {"role": _ROLES.get(_name(role), _name(role))}
