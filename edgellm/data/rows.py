"""What the readers of JSON and of tables share. Each is given only the start of a large file."""

from collections.abc import Iterator
from typing import Any

Rows = Iterator[tuple[int, Any]]  # each record, after the line that it starts on


class Truncated(Exception):
    """The next record runs past the part of the file that was read."""


class BadRecord(Exception):
    """Its arguments are a line's number, and what is wrong with that line."""
