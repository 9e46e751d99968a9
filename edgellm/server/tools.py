"""Telling a model of tools, and finding its calls in a reply."""

import json
import secrets
from contextlib import suppress
from functools import cache
from itertools import groupby

from edgellm.errors import EdgellmError
from edgellm.runtime.constraints import Constraint
from edgellm.runtime.model import Model
from edgellm.runtime.streaming import StopStrings
from edgellm.runtime.text import Text
from edgellm.server.bodies import Function
from edgellm.server.errors import Json

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_MOST_CALLS = 8
_INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n\nTo call one, reply with "
    f'{OPEN}{{{{"name": NAME, "arguments": {{{{...}}}}}}}}{CLOSE}'
)


def described(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    own = {
        "name": function.name,
        "description": function.description or "",
        "parameters": parameters,
    }
    return {"type": "function", "function": own}


@cache
def knows_tools(text: Text) -> bool:
    """Whether the chat template shows tools, and writes a call as JSON that `calls_in` reads."""
    tool = described(Function(name="probe", description="Described here"))
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[Json] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Returned here", "tool_call_id": call["id"]},
    ]
    with suppress(EdgellmError):
        prompt = text.decode(text.encode_chat(messages, [tool]))
        return all(part in prompt for part in ("Described here", '{"x": 1}', "Returned here"))
    return False


def in_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For any other template: tools, calls and results as ordinary text."""
    turns = []
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        turns.append(("system", _INSTRUCTIONS.format(tools=listed)))
    for message in messages:
        role, content = message["role"], message["content"]
        calls = (
            json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())
        )
        content += "".join(OPEN + call + CLOSE for call in calls)
        is_result = role == "tool"
        turns.append(
            ("user", f"<tool_response>{content}</tool_response>") if is_result else (role, content)
        )
    # Templates want one system message, and users and the assistant in turns.
    return [
        {"role": role, "content": "\n\n".join(content for _, content in own)}
        for role, own in groupby(turns, key=lambda turn: turn[0])
    ]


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
        self._tag, self._whole, self._shown = StopStrings([OPEN]), "", 0

    @property
    def held(self) -> str:
        return self._whole[self._shown :]

    @property
    def tagged(self) -> bool:
        return OPEN in self.held

    def push(self, piece: str) -> str:
        unseen = "" if self._whole.strip() else self._whole
        self._whole += piece
        if self._whole.lstrip()[:1] in "{[" or self._tag.stopped:
            return ""
        shown = self._tag.push(unseen + piece)
        self._shown += len(shown)
        return shown
