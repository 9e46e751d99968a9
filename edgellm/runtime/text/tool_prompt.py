"""Tools, calls and results as ordinary text, for a chat template that cannot render them."""

import json
from contextlib import suppress
from itertools import groupby

from edgellm.errors import EdgellmError
from edgellm.runtime.text.chat_template import ChatTemplates
from edgellm.runtime.text.messages import Message, Messages
from edgellm.runtime.text.tool_calls import CLOSE, OPEN

_INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n\nTo call one, reply with "
    f'{OPEN}{{{{"name": NAME, "arguments": {{{{...}}}}}}}}{CLOSE}'
)


def tool_definition(name: str, description: str | None, parameters: Message | None) -> Message:
    """With every field, since templates read them all."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def writes_json_calls(templates: ChatTemplates, with_tools: bool) -> bool:
    """Whether the chat template shows tools, and writes a call as JSON that `parse_calls` reads.

    A chat that has earlier calls, but no tools on offer, may get another template.
    """
    tools = [tool_definition("probe", "Described here", None)] if with_tools else None
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    messages: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Returned here", "tool_call_id": call["id"]},
    ]
    with suppress(EdgellmError):
        prompt = templates.render(messages, tools)
        shows_call = '{"x": 1}' in prompt and "Returned here" in prompt
        return shows_call and (not tools or "Described here" in prompt)
    return False


def in_plain_messages(messages: Messages, tools: Messages) -> list[Message]:
    turns = []
    if tools:
        turns.append(("system", _INSTRUCTIONS.format(tools="\n".join(map(_function, tools)))))
    for message in messages:
        calls = (OPEN + _function(call) + CLOSE for call in message.get("tool_calls", ()))
        content = message["content"] + "".join(calls)
        if message["role"] == "tool":
            turns.append(("user", f"<tool_response>{content}</tool_response>"))
        else:
            turns.append((message["role"], content))
    # Templates want one system message, and users and the assistant in turns.
    return [
        {"role": role, "content": "\n\n".join(content for _, content in run)}
        for role, run in groupby(turns, key=lambda turn: turn[0])
    ]


def _function(tool_or_call: Message) -> str:
    return json.dumps(tool_or_call.get("function", tool_or_call), ensure_ascii=False, default=str)
