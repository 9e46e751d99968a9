"""A cache's tensors in the host's memory, where ONNX Runtime changes them in place."""

import math
import mmap
from typing import Any

import numpy as np

from edgellm import system
from edgellm.bundle.manifest import Manifest
from edgellm.errors import NoRoom
from edgellm.runtime.backends.libraries import onnxruntime
from edgellm.runtime.backends.onnx.session import bind_inputs, bind_state
from edgellm.runtime.cache.buffers import Buffers, StepIO, corner
from edgellm.runtime.cache.state import Array, Buffer


class HostBuffers(Buffers):
    is_reserved = True

    def __init__(self, manifest: Manifest, session: Any, slots: int) -> None:
        super().__init__(manifest, "cpu", slots)
        self._session = session
        self._memory: list[mmap.mmap] = []
        for spec in manifest.state:
            shape = (slots, *self.shape(spec, manifest.context))
            self._memory.append(_reserve(math.prod(shape) * np.dtype(spec.dtype).itemsize))
            self.tensors[spec.name] = np.frombuffer(self._memory[-1], spec.dtype).reshape(shape)
        wrap = onnxruntime().OrtValue.ortvalue_from_numpy
        self._binding = bind_state(session, {name: wrap(x) for name, x in self.tensors.items()})

    def buffer(self, name: str, slot: int) -> Buffer:
        return self.tensors[name][slot : slot + 1]

    def allocate(self, content: Array) -> Buffer:
        return content

    def read(self, buffer: Buffer) -> Array:
        return buffer

    def write(self, buffer: Buffer, content: Array) -> None:
        buffer[0][corner(content.shape)] = content

    def copy(self, source: Buffer, target: Buffer) -> None:
        target[...] = source

    def release(self, slot: int) -> None:
        for memory in self._memory:
            size = len(memory) // len(self.capacities)
            system.release(memory, slot * size, (slot + 1) * size)

    def run(self, step: StepIO) -> list[Array]:
        inputs, source, _, logits, taps = step
        binding = self._binding
        bind_inputs(binding, inputs, source)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        for name in taps:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        return [x.numpy().copy() for x in binding.get_outputs()[-len(taps) :]] if taps else []


def _reserve(size: int) -> mmap.mmap:
    try:
        return system.reserve(size)
    except (OSError, OverflowError) as error:
        raise NoRoom(
            f"Cannot reserve {size:,} bytes of address space for state ({error}). "
            "Raise `ulimit -v`, or lower `context` in the bundle's edgellm.json."
        ) from error
