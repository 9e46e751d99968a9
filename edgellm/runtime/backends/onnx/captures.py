"""Keeping other threads off the GPU while a CUDA graph is captured.

ONNX Runtime captures for the whole process. If any thread allocates, frees or waits meanwhile, both
its call and the capture fail.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LOCK = threading.Lock()
_DROPPED: list[dict[str, Any]] = []


@contextmanager
def exclusive() -> Iterator[None]:
    """For a capture, and for whatever another thread might do to the GPU during one."""
    try:
        with _LOCK:
            yield
    finally:
        _free_dropped()


def free_between_captures(session: Any) -> None:
    """Its attributes, which own the GPU's memory, outlive it until no capture is under way."""
    weakref.finalize(session, _drop, vars(session)).atexit = False


def _drop(attributes: dict[str, Any]) -> None:
    _DROPPED.append(attributes)
    _free_dropped()


def _free_dropped() -> None:
    # It never waits, since the collector may call it in the thread that holds the lock.
    while _DROPPED and _LOCK.acquire(blocking=False):
        try:
            while _DROPPED:
                _DROPPED.pop().clear()
        finally:
            _LOCK.release()
