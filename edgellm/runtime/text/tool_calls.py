"""Finding tool calls in a reply: JSON between the tags, or JSON that starts the reply."""

import json
import secrets
from typing import Any

from edgellm.runtime.text.detokenizer import StopStrings

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def parse_calls(text: str, names: list[str]) -> list[dict[str, Any]] | None:
    """The calls in OpenAI's form, or None unless all of the text is well-formed calls."""
    found = []
    while text := text.lstrip().removeprefix(CLOSE).lstrip().removeprefix(OPEN).lstrip():
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return None
        text = text[end:]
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
        self._first = ""  # the first character that is not a space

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
