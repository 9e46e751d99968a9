"""The cores and memory of the machine at hand."""

import contextlib
import ctypes
import os
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil


def default_threads(root: Path = Path("/")) -> int:
    """One per physical core that this process may use: sibling threads only share its units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "linux":
        return cores
    # Rounded down, since threads spin while they wait, and all stop once the quota is spent.
    return max(1, int(min(cores, len(os.sched_getaffinity(0)), *_cpu_quotas(root))))


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores, from this process's control groups and all those above them."""
    for line in system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / path for path in (own, *own.parents)):
            limit = " ".join(system_file(folder / name) for name in names).split()
            if len(limit) == 2 and all(map(str.isdigit, limit)):
                yield int(limit[0]) / int(limit[1])


def system_file(path: Path) -> str:
    """Empty where this system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").replace("\0", " ").strip()
    return ""


def available_memory() -> int:
    return psutil.virtual_memory().available


def total_memory() -> int:
    return psutil.virtual_memory().total


def read_bandwidth(threads: int, size: int) -> float:
    """Bytes a second that these threads read from `size` bytes, at the best of five passes."""
    parts = np.array_split(np.ones(size // 4, np.uint32), threads)
    best = float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - started)
    return size / best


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
