"""Reading the text files that users write."""

from pathlib import Path

from edgellm.errors import EdgellmError


def read_text(path: Path, most_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except UnicodeDecodeError as error:
        raise EdgellmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise EdgellmError(f"Cannot read {path}: {error.strerror}. Name a text file.") from error
    if "\0" in text:
        raise EdgellmError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text
