"""Reading the text files that users write."""

from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from edgellm.errors import EdgellmError


def read_text(source: Path | BinaryIO, most_characters: int) -> str:
    path = source if isinstance(source, Path) else "The input"
    try:
        with TextIOWrapper(
            source.open("rb") if isinstance(source, Path) else source, "utf-8-sig"
        ) as file:
            text = file.read(most_characters)
    except UnicodeDecodeError as error:
        raise EdgellmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise EdgellmError(f"Cannot read {path}: {error.strerror}. Name a text file.") from error
    if "\0" in text:
        raise EdgellmError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text
