"""The memory that sequences keep between steps."""

import contextlib
import mmap
import sys
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import Manifest, state_bytes
from edgellm.devices import host
from edgellm.errors import EdgellmError

# Python names this flag only from 3.13.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
# Asking the system what is free takes as long as a small model's layer.
_GRANT_BYTES = 16 << 20


class State:
    """State for `slots` sequences, as address space that costs memory only when touched."""

    def __init__(self, manifest: Manifest, slots: int = 1) -> None:
        self._bytes = partial(state_bytes, manifest.state, step_tokens=manifest.step_tokens)
        self._granted = [0] * slots
        self.tensors: dict[str, NDArray[Any]] = {}
        for spec in manifest.state:
            cells = spec.cells(manifest.context, manifest.step_tokens)
            memory = _reserve(slots * cells * spec.bytes_per_token)
            shape = (slots, spec.heads, cells, spec.cell_size)
            self.tensors[spec.name] = np.frombuffer(memory, spec.dtype).reshape(shape)

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        """Refuse to grow a sequence from `length` to `tokens` if the machine cannot hold it."""
        if tokens <= self._granted[slot]:
            return
        needed = self._bytes(tokens) - self._bytes(length)
        available = host.available_memory()
        if needed > available:
            raise EdgellmError(
                f"{tokens:,} tokens need {needed:,} more bytes of state, and {available:,} are "
                "available. Shorten the prompt or free some memory."
            )
        spare = min(_GRANT_BYTES, available - needed)
        self._granted[slot] = tokens + spare // max(self._bytes(1), 1)


def _reserve(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise EdgellmError(
            f"Cannot reserve {size:,} bytes of address space for state ({error}). "
            "Raise `ulimit -v`, or lower `context` in the bundle's edgellm.json."
        ) from error
    # One token would otherwise cost a huge page for every head.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory
