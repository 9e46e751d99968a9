"""State that ONNX Runtime changes in place, in the host's memory."""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import Manifest
from edgellm.bundle.state import state_bytes
from edgellm.devices import host
from edgellm.errors import NoRoom
from edgellm.runtime.backends.libraries import onnxruntime
from edgellm.runtime.backends.onnx.session import bind_inputs
from edgellm.runtime.cache.state import Inputs, Snapshot, check_room

# Python names this flag only from 3.13.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
# Asking the system what is free takes as long as a small model's layer.
_GRANT_BYTES = 16 << 20


class State:
    """State for `slots` sequences, as address space that costs memory only when touched."""

    def __init__(self, manifest: Manifest, session: Any, slots: int = 1) -> None:
        self._manifest, self._session, self._binding = manifest, session, session.io_binding()
        self._bytes = partial(state_bytes, manifest.state, step_tokens=manifest.step_tokens)
        self._granted = [0] * slots
        self.tensors: dict[str, NDArray[Any]] = {}
        self._memory: dict[str, mmap.mmap] = {}
        for spec in manifest.state:
            shape = (slots, *spec.shape(spec.entries(manifest.context, manifest.step_tokens)))
            memory = _reserve(math.prod(shape) * np.dtype(spec.dtype).itemsize)
            self._memory[spec.name] = memory
            self.tensors[spec.name] = np.frombuffer(memory, spec.dtype).reshape(shape)
            value = onnxruntime().OrtValue.ortvalue_from_numpy(self.tensors[spec.name])
            self._binding.bind_ortvalue_input(spec.name, value)
            self._binding.bind_ortvalue_output(f"{spec.name}.next", value)

    def run(
        self,
        inputs: Inputs,
        positions: NDArray[np.int64],
        logits: NDArray[np.float32],
        taps: list[str],
    ) -> list[Any]:
        binding = self._binding
        bind_inputs(binding, inputs)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        for name in taps:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        return (
            [value.numpy().copy() for value in binding.get_outputs()[-len(taps) :]] if taps else []
        )

    def snapshot(self, slot: int, length: int) -> Snapshot:
        parts = self._in_use(slot, length)
        return Snapshot.taken(self._manifest, length, lambda: {n: p.copy() for n, p in parts})

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        for name, part in self._in_use(slot, snapshot.length):
            part[...] = snapshot.tensors[name]

    def release(self, slot: int) -> None:
        """Give a slot's pages back to the system. Those that it shares with the next are zeroed."""
        self._granted[slot] = 0
        for name, tensor in self.tensors.items():
            own = tensor[slot].reshape(-1).view(np.uint8)
            start = slot * own.size
            head = min(-start % mmap.PAGESIZE, own.size)
            whole = (own.size - head) // mmap.PAGESIZE * mmap.PAGESIZE
            own[:head] = own[head + whole :] = 0
            if whole:
                self._memory[name].madvise(mmap.MADV_DONTNEED, start + head, whole)

    def _in_use(self, slot: int, length: int) -> Iterator[tuple[str, NDArray[Any]]]:
        for spec in self._manifest.state:
            if cells := spec.entries(length, self._manifest.step_tokens):
                yield spec.name, self.tensors[spec.name][slot][tuple(map(slice, spec.shape(cells)))]

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        """Refuse to grow a sequence from `length` to `tokens` if the machine cannot hold it."""
        if tokens <= self._granted[slot]:
            return
        needed = self._bytes(tokens) - self._bytes(length)
        available = host.available_memory()
        check_room(tokens, needed, available)
        spare = min(_GRANT_BYTES, available - needed)
        self._granted[slot] = tokens + spare // max(self._bytes(2) - self._bytes(1), 1)


def _reserve(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise NoRoom(
            f"Cannot reserve {size:,} bytes of address space for state ({error}). "
            "Raise `ulimit -v`, or lower `context` in the bundle's edgellm.json."
        ) from error
    # One token would otherwise cost a huge page for every head.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory
