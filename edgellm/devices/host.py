"""The cores and memory of the machine at hand."""

import contextlib
import ctypes
import functools
import os
import resource
import sys
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

# By cgroup version: the limits, the usage, and the entries of memory.stat that can be reclaimed.
_MEMORY_FILES = {
    1: (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    2: (
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}
_M_ARENA_MAX = -8
_UNLIMITED = 1 << 62  # version 1 writes no limit as a number just under 2**63
# For each engine, its files' inodes and its bytes. Engines on the same files share their pages.
_mapped_weights: dict[int, tuple[frozenset[int], int]] = {}


def default_threads(root: Path = Path("/")) -> int:
    """One per physical core that this process may use: sibling threads only share its units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "linux":
        return cores
    # Rounded down, since threads spin while they wait, and all stop once the quota is spent.
    return max(1, int(min(cores, len(os.sched_getaffinity(0)), *_cpu_quotas(root))))


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and cgroup version of this process's control groups and all those above them."""
    for line in system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            innermost = Path(group.lstrip("/"))
            for path in (innermost, *innermost.parents):
                yield root / "sys/fs/cgroup" / controllers / path, 1 if controllers else 2


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for folder, version in _cgroups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        limit = " ".join(system_file(folder / name) for name in names).split()
        if len(limit) == 2 and all(map(str.isdigit, limit)):
            yield int(limit[0]) / int(limit[1])


def system_file(path: Path) -> str:
    """Empty where this system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").replace("\0", " ").strip()
    return ""


def available_memory(root: Path = Path("/")) -> int:
    """What this process can still take, within its container's limit and beside its weights."""
    free = min([psutil.virtual_memory().available, *_cgroup_headroom(root)])
    return max(0, free - sum(dict(_mapped_weights.copy().values()).values()))


def _cgroup_headroom(root: Path) -> Iterator[int]:
    for folder, version, limit in _memory_limits(root, int(time.monotonic())):
        _, usage_file, reclaimable = _MEMORY_FILES[version]
        used, stat = int(system_file(folder / usage_file) or 0), _memory_stat(folder)
        yield limit - max(0, used - sum(int(stat.get(name, 0)) for name in reclaimable))


@functools.lru_cache(maxsize=1)
def _memory_limits(root: Path, second: int) -> list[tuple[Path, int, int]]:
    """Each limited group, its version and its limit. They seldom change, and are slow to find."""
    found = []
    for folder, version in _cgroups(root, "memory"):
        texts = [system_file(folder / name) for name in _MEMORY_FILES[version][0]]
        # Version 1 also gives the limit of the parents that a container cannot see.
        texts.append(_memory_stat(folder).get("hierarchical_memory_limit", ""))
        limit = min((int(text) for text in texts if text.isdigit()), default=_UNLIMITED)
        if limit < _UNLIMITED:
            found.append((folder, version, limit))
    return found


def _memory_stat(folder: Path) -> dict[str, str]:
    words = system_file(folder / "memory.stat").split()
    return dict(zip(words[::2], words[1::2], strict=False))


def count_mapped_weights(engine: object, folder: Path, needed: int) -> None:
    """While `engine` lives, count up to `needed` bytes of the files that it maps as memory in use.

    The system counts them as page cache, which is free. But every step reads them, so to evict
    them would mean reading the disk for each token.
    """
    inodes = frozenset(file.stat().st_ino for file in folder.iterdir() if file.is_file())
    mapped = 0
    for line in system_file(Path("/proc/self/maps")).splitlines():
        addresses, _, _, _, inode = line.split()[:5]
        if int(inode) in inodes:
            start, end = (int(address, 16) for address in addresses.split("-"))
            mapped += end - start
    _mapped_weights[id(engine)] = inodes, min(mapped, needed)
    weakref.finalize(engine, _mapped_weights.pop, id(engine), None)


def total_memory() -> int:
    """The whole machine's, whatever a container allows."""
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


def share_malloc_arenas() -> None:
    """glibc spreads threads over eight heaps a core, and each keeps what was freed in it."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_ARENA_MAX, 2)


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped weights included."""
    if sys.platform == "linux":
        # Linux's ru_maxrss starts from the parent's size.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
