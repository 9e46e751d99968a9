"""Progress bars. They go to stderr, and only when it is a terminal."""

from typing import NoReturn

from tqdm import tqdm


def progress(label: str, total: int, unit: str) -> "tqdm[NoReturn]":
    return tqdm(
        desc=label, total=total, unit=unit, unit_scale=total > 9999, leave=False, disable=None
    )
