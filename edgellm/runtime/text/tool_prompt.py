"""Tools, calls and results as ordinary text, for a chat template that has no place for them."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from edgellm.runtime.text.messages import Message

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = (
    "You may call these functions:\n{tools}\n\nTo call one, reply with "
    f'{OPEN}{{{{"name": NAME, "arguments": {{{{...}}}}}}}}{CLOSE}'
)


def in_plain_messages(
    messages: Sequence[Message], tools: Sequence[Message]
) -> list[dict[str, Any]]:
    turns = []
    if tools:
        turns.append(("system", _INSTRUCTIONS.format(tools="\n".join(map(_function, tools)))))
    for message in messages:
        role, content = message["role"], message["content"]
        content += "".join(OPEN + _function(call) + CLOSE for call in message.get("tool_calls", ()))
        is_result = role == "tool"
        turns.append(
            ("user", f"<tool_response>{content}</tool_response>") if is_result else (role, content)
        )
    # Templates want one system message, and users and the assistant in turns.
    return [
        {"role": role, "content": "\n\n".join(content for _, content in run)}
        for role, run in groupby(turns, key=lambda turn: turn[0])
    ]


def _function(tool_or_call: Message) -> str:
    return json.dumps(tool_or_call.get("function", tool_or_call), ensure_ascii=False, default=str)
