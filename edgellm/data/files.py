"""Reading the start of a user's file as texts and chats."""

import gzip
import json
import shlex
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from edgellm.data.json_rows import JsonRows, looks_like_json
from edgellm.data.layouts import Document, Record, has_layout, unknown_layout
from edgellm.data.rows import BadRecord, Rows, Truncated
from edgellm.data.table_rows import looks_like_table, table_rows
from edgellm.errors import EdgellmError, notice
from edgellm.text_files import checked_text, open_text

MOST_CHARACTERS = 4 << 20
_READ_PER_KEPT = 4  # records also hold syntax, and fields that we pass over
_MIN_RECORD_SIZE = 32  # what even an empty record counts for, which bounds their number
_KINDS = {".json": "JSON", ".jsonl": "JSON", ".ndjson": "JSON", ".csv": "CSV", ".tsv": "CSV"}
_FROM_DATASETS = (
    "Convert it with Hugging Face's `datasets` package: python -c \"import datasets, sys; "
    "datasets.Dataset.{reader}(sys.argv[1]).to_json('data.jsonl')\" {{path}}"
)
_NOT_READ = {
    ".parquet": ("a Parquet file", _FROM_DATASETS.format(reader="from_parquet")),
    ".arrow": ("an Arrow file", _FROM_DATASETS.format(reader="from_file")),
    ".zst": ("compressed with Zstandard", "Unpack it first: zstd -dk {path}"),
    ".xz": ("compressed with xz", "Unpack it first: xz -dk {path}"),
    ".bz2": ("compressed with bzip2", "Unpack it first: bzip2 -dk {path}"),
    ".zip": ("a ZIP archive", "Unpack it first: unzip {path}"),
    ".xlsx": ("an Excel workbook", 'Save the sheet as "CSV UTF-8".'),
}


def read_documents(path: Path, most_characters: int = MOST_CHARACTERS) -> list[Document]:
    """Plain text is one document of up to `most_characters`. Otherwise each record is one."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _NOT_READ:
        what, repair = _NOT_READ[suffix]
        raise EdgellmError(f"{path} is {what}. {repair.format(path=shlex.quote(str(path)))}")
    max_kept = max(most_characters, MOST_CHARACTERS)
    max_read = max_kept * _READ_PER_KEPT
    with _opened(path) as file:  # only once, since it may be a pipe
        text = checked_text(file.read(most_characters), path)
        if not text.strip():
            raise EdgellmError(f"{path} is empty. Give a file with some text.")
        if not (kind := _kind(text, suffix)):
            return [text.strip()]
        text += checked_text(file.read(max_read - len(text)), path)
        truncated = bool(file.read(1))
    if kind != _KINDS.get(suffix):
        notice(f"{path} starts like {kind}, so it is read as records, and not as plain text.")

    json_rows = JsonRows(text, truncated) if kind == "JSON" else None
    rows = iter(json_rows) if json_rows else table_rows(text, truncated)
    documents = _documents(rows, path, max_kept)
    if not documents and truncated:
        raise EdgellmError(
            f"No record with text ends in the first {max_read:,} characters of {path}. Split long "
            "texts into several records."
        )
    if not documents:
        raise EdgellmError(f"{path} has no record with text. Give some texts or chats.")
    if json_rows and json_rows.wrapped_in is not None:
        notice(f"The records of {path} are read from its list {json_rows.wrapped_in!r:.40}.")
    return documents


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        is_gzip = path.suffix.lower() == ".gz"
        with open_text(cast(BinaryIO, gzip.open(path)) if is_gzip else path, path) as file:
            yield file
    except (EOFError, zlib.error, OSError) as error:
        raise EdgellmError(f"Cannot unpack {path}: {error}. Name a whole gzip file.") from error


def _kind(text: str, suffix: str) -> str | None:
    """None for plain text."""
    if looks_like_json(text):
        return "JSON"
    return _KINDS.get(suffix) or ("CSV" if looks_like_table(text) else None)


def _documents(rows: Rows, path: Path, room: int) -> list[Document]:
    documents: list[Document] = []
    empty: list[int] = []
    first_lines: dict[tuple[str, ...], int] = {}  # of each set of fields
    used_fields: dict[str, None] = {}
    try:
        for line, value in rows:
            try:
                record = Record(value, line)
                document = record.document()
                size = _size(document or "")
            except EdgellmError as error:
                raise BadRecord(line, f"cannot be read. {error}") from error
            first_lines.setdefault(record.keys, line)
            if not document:
                empty.append(line)
            else:
                documents.append(document[:room] if isinstance(document, str) else document)
                if record.has_unused_fields:
                    used_fields |= dict.fromkeys(record.used)
            if (room := room - max(size, _MIN_RECORD_SIZE)) <= 0:
                break
    except BadRecord as error:
        raise EdgellmError(f"Line {error.args[0]} of {path} {error.args[1]}") from error
    except Truncated:
        pass
    _check_layouts(first_lines, path)
    if documents and empty:
        notice(
            f"Skipped {len(empty):,} of the {len(empty) + len(documents):,} records read from "
            f"{path}, for having no text. The first is on line {empty[0]}."
        )
    if used_fields:
        notice(f"Of the fields in {path}, these are used: {', '.join(used_fields)}.")
    return documents


def _check_layouts(first_lines: dict[tuple[str, ...], int], path: Path) -> None:
    """Some writers leave out a null field, so a record may have only a part of a known layout."""
    known = {key for keys in first_lines if has_layout(keys) for key in keys}
    for keys, line in first_lines.items():
        if not known.issuperset(keys):
            raise EdgellmError(f"Line {line} of {path} cannot be read. {unknown_layout(keys)}")


def _size(document: Document) -> int:
    try:
        if not isinstance(document, str):
            document = json.dumps([document.messages, document.tools], ensure_ascii=False)
            if len(document) > MOST_CHARACTERS:
                raise EdgellmError(f"Its chat has over {MOST_CHARACTERS:,} characters. Split it.")
        document.encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise EdgellmError(f"It holds {half}, which is half of a character. Remove it.") from error
    return len(document)
