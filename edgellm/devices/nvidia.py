"""The first NVIDIA GPU, asked through its driver, which needs no package."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

from edgellm.devices import host

_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76  # attributes of a device


class NoGpu(Exception):
    """Its message says why."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    integrated: bool
    memory: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]})"


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NoGpu("there is no NVIDIA driver (libcuda.so.1)") from error


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        reason = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(reason))
        raise NoGpu(f"the NVIDIA driver says: {(reason.value or b'').decode() or status}")


def _ask(kind: Any, function: str, *arguments: object) -> Any:
    answer = kind()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value


def _first_device() -> int:
    _call("cuInit", 0)
    return _ask(ctypes.c_int, "cuDeviceGet", 0)


def first_gpu() -> Gpu:
    device = _first_device()
    integrated, major, minor = (
        _ask(ctypes.c_int, "cuDeviceGetAttribute", key, device)
        for key in (_INTEGRATED, _MAJOR, _MINOR)
    )
    name = _ask(ctypes.c_char * 256, "cuDeviceGetName", 256, device).decode(errors="replace")
    memory = _ask(ctypes.c_size_t, "cuDeviceTotalMem_v2", device)
    return Gpu(name, (major, minor), bool(integrated), memory)


@functools.cache
def _context() -> ctypes.c_void_p:
    return ctypes.c_void_p(_ask(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", _first_device()))


def available_memory() -> int:
    if first_gpu().integrated:
        return host.available_memory()  # CUDA's own figure counts the page cache as used
    _call("cuCtxSetCurrent", _context())
    return _ask(ctypes.c_size_t, "cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))
