"""Messages and tools as callers give them, in the form that chat templates take."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgellm.errors import EdgellmError

Message = Mapping[str, Any]
Messages = Sequence[Message]


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """Content becomes one string, and a call's arguments an object. Null fields are dropped."""
    messages = list(messages) if _is_list(messages) else []
    if not messages:
        raise EdgellmError(
            'A chat is a list of one or more {"role": ..., "content": ...} messages.'
        )
    return [_checked(message, f"Message {number}") for number, message in enumerate(messages, 1)]


def checked_tools(tools: Any) -> list[Message] | None:
    listed: list[Any] = list(tools) if _is_list(tools) else [] if tools is None else [None]
    if not all(isinstance(tool, Mapping) for tool in listed):
        raise EdgellmError(
            'The tools must be a list of {"type": "function", "function": {...}} objects.'
        )
    return listed or None


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _checked(given: Any, name: str) -> dict[str, Any]:
    if hasattr(given, "model_dump"):  # a reply from OpenAI's client
        given = given.model_dump()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise EdgellmError(f"{name} needs a string as its 'role'.")
    # Templates ask whether a field is there, and data sets give every message every field.
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(c, name) for c in (calls if _is_list(calls) else [None])]
    return message | {"content": _text(message, name)}


def _text(message: Message, name: str) -> str:
    content = message.get("content", "" if message["role"] == "assistant" else None)
    if isinstance(content, str):
        return content
    if isinstance(content, Mapping) and message["role"] == "tool":
        with suppress(TypeError, ValueError, RecursionError):
            return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list | tuple):
        raise EdgellmError(f"{name} needs a string as its 'content', or a list of text parts.")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text":
            raise EdgellmError(
                f"{name} has a part of type {kind!r:.40}. Only parts of type 'text' are supported."
            )
        if not isinstance(part.get("text"), str):
            raise EdgellmError(f"{name} has a text part without a string as its 'text'.")
    return "\n".join(part["text"] for part in content)


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise EdgellmError(
            f'{name} needs a list of {{"function": {{"name": ..., "arguments": ...}}}} as its '
            "'tool_calls'."
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # an agent may show the model its own bad call
            arguments = json.loads(arguments)
    identity = {} if call.get("id") is None else {"id": call["id"]}
    called = {"name": function["name"], "arguments": arguments}
    return identity | {"type": "function", "function": called}
