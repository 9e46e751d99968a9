"""The records in JSON: one to a line, in an array, or in an array that an object wraps."""

import json
import re
from contextlib import suppress
from typing import Any

from edgellm.data.layouts import is_message, is_record
from edgellm.data.rows import BadRecord, Rows, Truncated

_LOOKS_LIKE_JSON = re.compile(r"""\s*(?:(?:\[\s*){0,2}\{\s*["']|\[\s*"[^\n]*"\s*,)""")
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined each bring a byte-order mark
_COLON = re.compile(r"\s*:\s*")
_DECODER = json.JSONDecoder()
_LISTS_OF_TEXTS = {"data", "text", "texts", "documents", "sentences"}
_MAX_WRAPPER_KEYS = 1000
_LONGEST_ESCAPE = 12  # the decoder reports a truncated word or escape where that starts


def looks_like_json(text: str) -> bool:
    return bool(_LOOKS_LIKE_JSON.match(text))


class JsonRows:
    def __init__(self, text: str, truncated: bool) -> None:
        self._text = text
        self._truncated = truncated
        self._at = 0
        self._line = 1
        self.wrapped_in: str | None = None

    def __iter__(self) -> Rows:
        self._move(0)
        if wrapped := self._wrapped():
            self.wrapped_in, start = wrapped
            self._move(start)
            yield from self._array()
            return
        while self._at < len(self._text):
            if self._holds_items(self._at) and not is_message(self._first_item(self._at)):
                yield from self._array()
            else:
                yield self._row()

    def _array(self) -> Rows:
        self._move(self._at + 1)
        while not self._text.startswith("]", self._at):
            yield self._row()
        self._move(self._at + 1)

    def _row(self) -> tuple[int, Any]:
        line = self._line
        value, end = self._decode(self._at)
        self._move(end)
        return line, value

    def _wrapped(self) -> tuple[str, int] | None:
        """The key and start of the records, if the file is one object that holds them."""
        if not self._text.startswith("{", self._at):
            return None
        lists: list[tuple[str, int, Any]] = []
        keys: list[str] = []
        at = self._after_gap(self._at + 1)
        try:
            while not self._text.startswith("}", at):
                key, at = self._decode(at)
                colon = _COLON.match(self._text, at)
                if not colon or not isinstance(key, str) or len(keys) == _MAX_WRAPPER_KEYS:
                    return None
                keys.append(key)
                if self._holds_items(colon.end()):
                    lists.append((key, colon.end(), self._first_item(colon.end())))
                at = self._after_gap(self._decode(colon.end())[1])
            if self._after_gap(at + 1) < len(self._text):
                return None
        except (Truncated, BadRecord):  # any fault is met again when the rows are read
            pass
        found = [entry for entry in lists if is_record(entry[2])]
        found += [e for e in lists if e[0] in _LISTS_OF_TEXTS and isinstance(e[2], str)]
        if not is_record(dict.fromkeys(keys)):  # so that an error names the fields of the records
            found += [entry for entry in lists if isinstance(entry[2], dict)]
        return found[0][:2] if found else None

    def _holds_items(self, at: int) -> bool:
        text = self._text
        return text.startswith("[", at) and not text.startswith("]", self._after_gap(at + 1))

    def _first_item(self, array: int) -> Any:
        with suppress(BadRecord):
            return self._decode(self._after_gap(array + 1))[0]
        return None

    def _decode(self, at: int) -> tuple[Any, int]:
        try:
            return _DECODER.raw_decode(self._text, at)
        except json.JSONDecodeError as error:
            at_end = len(self._text) - error.pos <= _LONGEST_ESCAPE
            if self._truncated and (at_end or error.msg.startswith("Unterminated string")):
                raise Truncated from error
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            cause = cause if error.pos < len(self._text) else "the file ends too early"
            raise BadRecord(self._line, f"is not JSON ({cause}). Fix or remove it.") from error
        except (ValueError, RecursionError) as error:
            fault = "is nested too deeply, or holds a number of thousands of digits. Remove it."
            raise BadRecord(self._line, fault) from error

    def _after_gap(self, at: int) -> int:
        return gap.end() if (gap := _GAP.match(self._text, at)) else at

    def _move(self, to: int) -> None:
        to = self._after_gap(to)
        self._line += self._text.count("\n", self._at, to)
        self._at = to
