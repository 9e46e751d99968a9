"""The records in a CSV or TSV file, whose header names their fields."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from edgellm.data.layouts import has_layout, unknown_layout
from edgellm.data.rows import BadRecord, Rows, Truncated

_DELIMITERS = ",\t;|"
# Before it may come blank rows, and Excel's line that names the delimiter.
_HEADER = re.compile(r"(?:sep=.)?(?:[\s,;|]*\n)?(.{0,10000})")


def _header(text: str) -> tuple[int, str, list[str]]:
    """Its start, the delimiter that gives it the most columns, and their names."""
    found = _HEADER.match(text)
    assert found
    splits = {d: next(csv.reader([found[1]], delimiter=d), []) for d in _DELIMITERS}
    delimiter = max(splits, key=lambda d: (has_layout(splits[d]), len(splits[d])))
    return found.start(1), delimiter, splits[delimiter]


def looks_like_table(text: str) -> bool:
    names = _header(text)[2]
    return len(names) > 1 and has_layout(names) and all(re.fullmatch(r"\w*", n) for n in names)


def table_rows(text: str, truncated: bool) -> Rows:
    start, delimiter, names = _header(text)
    first = line = text.count("\n", 0, start) + 1
    if not has_layout(names):
        raise BadRecord(line, f"is not a header that edgellm reads. {unknown_layout(names)}")

    def reader(**options: Any) -> Any:
        lines = _lines(text, start, truncated)
        spaced = names[-1].startswith(" ")
        options |= {"skipinitialspace": spaced, "strict": True}
        return csv.reader(lines, delimiter=delimiter, **options)

    limit = csv.field_size_limit(len(text) + 1)
    try:
        # Many TSV files quote nothing, and then a quotation mark is only a character.
        quoted = delimiter != "\t" or _is_well_quoted(reader())
        rows = reader(quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
        for cells in rows:
            if len(names) == 1:
                cells = [delimiter.join(cells)]
            if any(map(str.strip, cells[len(names) :])):
                fault = f"has {len(cells)} cells, and the header has {len(names)}"
                raise BadRecord(line, f"{fault}. Quote each cell that holds {delimiter!r}.")
            if line > first and any(map(str.strip, cells)) and cells != names:
                yield line, dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            line = first + rows.line_num
    except csv.Error as error:
        repair = "Close each quoted cell, and double the quotation marks inside one."
        raise BadRecord(line, f"has a stray quotation mark ({error}). {repair}") from error
    finally:
        csv.field_size_limit(limit)  # it is the whole process's


def _lines(text: str, start: int, truncated: bool) -> Iterator[str]:
    while end := text.find("\n", start) + 1:
        yield text[start:end]
        start = end
    if truncated:
        raise Truncated
    yield text[start:]


def _is_well_quoted(rows: Iterator[list[str]]) -> bool:
    try:
        deque(rows, maxlen=0)
    except (csv.Error, Truncated) as error:
        return isinstance(error, Truncated)
    return True
