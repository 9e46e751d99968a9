"""Checking the settings in a checkpoint's JSON files."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec

from edgellm.errors import EdgellmError, notice

Settings = TypeVar("Settings")
_REMOVE_IT = "Remove it from a local copy of the checkpoint, and export that."


def typed(file: str, given: dict[str, Any], kind: type[Settings]) -> Settings:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise bad_value(file, error) from error


def bad_value(file: str, cause: object) -> EdgellmError:
    return EdgellmError(f"{file} has a bad value: {cause}. Fix it.")


def lacking(file: str, option: str, way_out: str = _REMOVE_IT) -> EdgellmError:
    return EdgellmError(f"{file} sets {option}, which edgellm lacks. {way_out}")


def lacks(file: str, what: str) -> EdgellmError:
    return EdgellmError(f"{file} has {what}, which edgellm lacks. Use a checkpoint without it.")


def notify_unknown(file: str, names: Iterable[str], library: str) -> None:
    if unknown := sorted(names):
        notice(f"{file} sets {', '.join(unknown)}, which is ignored, as in {library}.")


def first_few(names: Sequence[str], shown: int) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
