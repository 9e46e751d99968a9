"""Every call that differs between operating systems: files, memory and a process's limits."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

IS_LINUX = sys.platform == "linux"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_MAP_NORESERVE = 0x4000 if IS_LINUX else 0  # Python names this flag only from 3.13
_M_ARENA_MAX = -8
_UNLIMITED = 1 << 62  # cgroup v1 writes no limit as a number just under 2**63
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


def _libc(function: str, *arguments: object) -> int | None:
    """None where Linux's C library lacks the function, and on other systems."""
    found = IS_LINUX and getattr(ctypes.CDLL(None), function, None)
    return found(*arguments) if found else None


def read_text(path: Path) -> str:
    """One of the kernel's files. It is empty where this system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").replace("\0", " ").strip()
    return ""


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    """It leaves the file's position alone, so threads may share the descriptor."""
    return os.pread(descriptor, size, offset)


def path_of(descriptor: int) -> Path:
    """A name for an open file, which holds even if the file is renamed or deleted."""
    return Path(f"/dev/fd/{descriptor}")


@contextlib.contextmanager
def locked(path: Path, if_taken: Exception) -> Iterator[None]:
    """Hold a lock file without waiting for it. The lock ends with the process."""
    import filelock  # which takes 60 ms to import

    try:
        held = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise if_taken from None
    with held:
        yield


def swap_folders(first: Path, second: Path) -> bool:
    """Atomically, where the system and the file system can. Returns whether they could."""
    paths = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second)
    return _libc("renameat2", *paths, _RENAME_EXCHANGE) == 0


def flush(path: Path) -> None:
    """Wait until a file or a folder is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def reserve(size: int) -> mmap.mmap:
    """Address space that reads as zeros, and costs memory only where it is written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    if sys.platform == "linux":  # one write would otherwise cost a huge page
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


def release(memory: mmap.mmap, start: int, end: int) -> None:
    """Give back the whole pages in a range of reserved memory, and zero the rest of the range."""
    first = min(start + -start % mmap.PAGESIZE, end)
    last = max(first, end - end % mmap.PAGESIZE)
    memory[start:first] = bytes(first - start)
    memory[last:end] = bytes(end - last)
    if last > first:
        memory.madvise(mmap.MADV_DONTNEED, first, last - first)


def release_freed_memory() -> None:
    """glibc keeps what was freed among blocks still in use, until it is asked to give it back."""
    _libc("malloc_trim", 0)


def share_malloc_arenas() -> None:
    """glibc spreads threads over eight heaps a core, and each keeps what was freed in it."""
    _libc("mallopt", _M_ARENA_MAX, 2)


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped files included."""
    if IS_LINUX:  # whose ru_maxrss starts from the parent's size
        return int(read_text(Path("/proc/self/status")).split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def anonymous_memory(pid: int | None = None) -> int:
    """A process's resident bytes that no file backs, so that the system cannot drop them."""
    usage = psutil.Process(pid).memory_info()
    return usage.rss - getattr(usage, "shared", 0)


def mapped_bytes(inodes: Collection[int]) -> int:
    """How much of these files this process has mapped. Only Linux says."""
    total = 0
    for line in read_text(Path("/proc/self/maps")).splitlines():
        addresses, _, _, _, inode = line.split()[:5]
        if int(inode) in inodes:
            start, end = (int(address, 16) for address in addresses.split("-"))
            total += end - start
    return total


def limit_process(pid: int, more_bytes: int) -> None:
    """On Linux, let a child allocate only so much more, and leave no core dump when it ends."""
    if sys.platform == "linux":
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))
            limit = process.memory_info().data + more_bytes
            current = process.rlimit(psutil.RLIMIT_DATA)[0]
            if not 0 <= current <= limit:  # unless it is lower already
                process.rlimit(psutil.RLIMIT_DATA, (limit, limit))


def cpu_limits(root: Path) -> Iterator[float]:
    """In cores: this process's affinity, and the quotas of its cgroups."""
    if sys.platform == "linux":
        yield len(os.sched_getaffinity(0))
    for folder, version in _cgroups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        limit = " ".join(read_text(folder / name) for name in names).split()
        if len(limit) == 2 and all(map(str.isdigit, limit)):
            yield int(limit[0]) / int(limit[1])


def memory_headroom(root: Path) -> Iterator[int]:
    """The bytes that are left under the limit of each of this process's cgroups."""
    for folder, version, limit in _memory_limits(root, int(time.monotonic())):
        _, usage_file, reclaimable = _MEMORY_FILES[version]
        used = int(read_text(folder / usage_file) or 0)
        stat = _memory_stat(folder)
        yield limit - max(0, used - sum(int(stat.get(name, 0)) for name in reclaimable))


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and version of this process's cgroups and all those above them."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            innermost = Path(group.lstrip("/"))
            for path in (innermost, *innermost.parents):
                yield root / "sys/fs/cgroup" / controllers / path, 1 if controllers else 2


@functools.lru_cache(maxsize=1)
def _memory_limits(root: Path, second: int) -> list[tuple[Path, int, int]]:
    """Each limited cgroup, its version and its limit. They seldom change, and are slow to find."""
    found = []
    for folder, version in _cgroups(root, "memory"):
        texts = [read_text(folder / name) for name in _MEMORY_FILES[version][0]]
        # Version 1 also gives the limit of the parents that a container cannot see.
        texts.append(_memory_stat(folder).get("hierarchical_memory_limit", ""))
        limit = min((int(text) for text in texts if text.isdigit()), default=_UNLIMITED)
        if limit < _UNLIMITED:
            found.append((folder, version, limit))
    return found


def _memory_stat(folder: Path) -> dict[str, str]:
    words = read_text(folder / "memory.stat").split()
    return dict(zip(words[::2], words[1::2], strict=False))
