"""The cores and memory of the machine at hand."""

import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from edgellm import system

# For each engine, its files' inodes and its bytes. Engines on the same files share their pages.
_mapped_weights: dict[int, tuple[frozenset[int], int]] = {}


def default_threads(root: Path = Path("/")) -> int:
    """One per physical core that this process may use: sibling threads only share its units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    # Rounded down, since threads spin while they wait, and all stop once the quota is spent.
    return max(1, int(min([cores, *system.cpu_limits(root)])))


def available_memory(root: Path = Path("/")) -> int:
    """What this process can still take, within its container's limit and beside its weights."""
    free = min([psutil.virtual_memory().available, *system.memory_headroom(root)])
    return max(0, free - sum(dict(_mapped_weights.copy().values()).values()))


def count_mapped_weights(engine: object, folder: Path, needed: int) -> None:
    """While `engine` lives, count up to `needed` bytes of the files that it maps as memory in use.

    The system counts them as page cache, which is free. But every step reads them, so to evict
    them would mean reading the disk for each token.
    """
    inodes = frozenset(file.stat().st_ino for file in folder.iterdir() if file.is_file())
    _mapped_weights[id(engine)] = inodes, min(system.mapped_bytes(inodes), needed)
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
