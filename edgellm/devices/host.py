"""The cores and memory of the machine at hand."""

import ctypes
import os
import resource
import sys
from pathlib import Path

import psutil


def default_threads() -> int:
    """One per physical core that this process may use: sibling threads only share its units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def available_memory() -> int:
    return psutil.virtual_memory().available


def release_freed_memory() -> None:
    """glibc keeps what was freed among blocks still in use, until it is asked to give it back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped weights included."""
    if sys.platform == "linux":
        # Linux's ru_maxrss starts from the parent's size.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
