"""Keeping other threads off the GPU while a CUDA graph is captured.

ONNX Runtime captures for the whole process. If any thread allocates, frees or waits meanwhile, both
its call and the capture fail.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_THREAD = ThreadPoolExecutor(1, "edgellm-device")
_LOCK = threading.Lock()
_DROPPED: list[dict[str, Any]] = []


def on_device_thread(function: Callable[..., T], *arguments: object) -> T:
    """A CUDA graph belongs to the thread that captured it, and no model may run meanwhile."""
    return _THREAD.submit(function, *arguments).result()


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
