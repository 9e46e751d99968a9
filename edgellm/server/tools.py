"""Telling a model of tools, and finding its calls in a reply."""

import json
import secrets
from contextlib import suppress
from functools import cache

from edgellm.errors import EdgellmError, RunFailed, TooCostly
from edgellm.runtime.model import Model
from edgellm.runtime.sampling.constraints import Constraint
from edgellm.runtime.text.detokenizer import StopStrings
from edgellm.runtime.text.tokenizer import Text
from edgellm.runtime.text.tool_prompt import CLOSE, OPEN, in_plain_messages
from edgellm.server.errors import Json
from edgellm.server.schemas import Function

_MOST_CALLS = 8


def described(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    fields = {
        "name": function.name,
        "description": function.description or "",
        "parameters": parameters,
    }
    return {"type": "function", "function": fields}


@cache
def knows_tools(text: Text, *, offered: bool = True) -> bool:
    """Whether the chat template shows tools, and writes a call as JSON that `calls_in` reads.

    A chat that has earlier calls, but no tools on offer, may get another template.
    """
    tools = [described(Function(name="probe", description="Described here"))] if offered else None
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[Json] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Returned here", "tool_call_id": call["id"]},
    ]
    with suppress(EdgellmError):
        prompt = text.chats.templates.render(messages, tools)
        shows_call = '{"x": 1}' in prompt and "Returned here" in prompt
        return shows_call and (not offered or "Described here" in prompt)
    return False


def for_template(
    text: Text, messages: list[Json], functions: list[Function]
) -> tuple[list[Json], list[Json]]:
    """The messages and tools to render, so that the model's calls can be read."""
    tools = [described(function) for function in functions]
    uses_tools = tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
    if uses_tools and not knows_tools(text, offered=bool(tools)):
        return in_plain_messages(messages, tools), []
    return messages, tools


def call_schema(model: Model, functions: list[Function], *, several: bool) -> Json:
    """A list of calls, each with arguments that its function's schema allows."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                # With an id of its own, a schema keeps its references when it is inside another.
                "arguments": _enforceable(model, function) | {"$id": f"urn:tool:{index}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    limits = {"minItems": 1, "maxItems": _MOST_CALLS if several else 1}
    return {"type": "array", "items": {"anyOf": calls}} | limits


def _enforceable(model: Model, function: Function) -> Json:
    schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
    try:
        Constraint(model.vocabulary, "json_schema", schema)
    except (TooCostly, RunFailed):  # they end the request, whatever the other tools are
        raise
    except EdgellmError as error:
        if function.strict:
            raise EdgellmError(f"The function {function.name} is strict. {error}") from error
        return {"type": "object"}
    return schema


def calls_in(text: str, functions: list[Function]) -> list[Json] | None:
    """The calls in OpenAI's form, or None unless all of the text is well-formed calls."""
    names, found, rest = [function.name for function in functions], list[Json](), text
    while rest := rest.lstrip().removeprefix(CLOSE).lstrip().removeprefix(OPEN).lstrip():
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            return None
        rest = rest[end:]
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict) or call.get("name") not in names:
                return None
            if not isinstance(arguments := call.get("arguments", call.get("parameters")), dict):
                return None
            called = {"name": call["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
            # Mistral's template takes only ids of nine letters and digits.
            found.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": called})
    return found or None


class CallSplitter:
    """Lets a reply's text through, until a call may have begun.

    That is at the opening tag, or at JSON that starts the reply: a special token before it is
    never shown.
    """

    def __init__(self) -> None:
        self._tag = StopStrings([OPEN])
        self._pieces: list[str] = []
        self._shown = 0
        self._first = ""  # character that is not a space

    @property
    def held(self) -> str:
        return "".join(self._pieces)[self._shown :]

    @property
    def tagged(self) -> bool:
        return OPEN in self.held

    def push(self, piece: str) -> str:
        self._pieces.append(piece)
        if not self._first and piece.strip():
            self._first, piece = piece.lstrip()[0], self.held
        if self._first in ("", "{", "[") or self._tag.stopped:
            return ""
        shown = self._tag.push(piece)
        self._shown += len(shown)
        return shown
