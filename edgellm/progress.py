"""Progress bars. They go to stderr, and only when it is a terminal."""

from typing import NoReturn

from tqdm import tqdm


def progress(label: str, total: int, unit: str, delay: float = 0) -> "tqdm[NoReturn]":
    """With a `delay` in seconds, work that ends sooner shows nothing."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=total > 9999,
        delay=delay,
        leave=False,
        disable=None,
    )
