"""Reading the text files that users write."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO

from edgellm.errors import EdgellmError


def read_text(source: Path | BinaryIO, most_characters: int) -> str:
    name = source if isinstance(source, Path) else "The input"
    with open_text(source, name) as file:
        return checked_text(file.read(most_characters), name)


@contextmanager
def open_text(source: Path | BinaryIO, name: Path | str) -> Iterator[TextIO]:
    try:
        with TextIOWrapper(
            source.open("rb") if isinstance(source, Path) else source, "utf-8-sig"
        ) as file:
            yield file
    except UnicodeDecodeError as error:
        raise EdgellmError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        cause = error.strerror or error
        raise EdgellmError(f"Cannot read {name}: {cause}. Name a text file.") from error


def checked_text(text: str, name: Path | str) -> str:
    if "\0" in text:
        raise EdgellmError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text
