"""One sequence's tensors on an IREE device."""

import numpy as np

from edgellm.bundle.graphs import DECODE, SEEN, STEP
from edgellm.bundle.manifest import Manifest, Provider
from edgellm.runtime.backends.iree.program import Program
from edgellm.runtime.cache.buffers import Buffers, StepIO, padded
from edgellm.runtime.cache.state import Array, Buffer


class IreeBuffers(Buffers):
    def __init__(self, manifest: Manifest, provider: Provider, program: Program) -> None:
        super().__init__(manifest, provider)
        self._program = program

    def allocate(self, content: Array) -> Buffer:
        return self._program.upload(content)

    def read(self, buffer: Buffer) -> Array:
        return self._program.download(buffer)

    def write(self, buffer: Buffer, content: Array) -> None:
        self.copy(self.allocate(padded(content, buffer.shape[1:])), buffer)

    def copy(self, source: Buffer, target: Buffer) -> None:
        self._program.copy(source.get_buffer(), target.get_buffer())

    def run(self, step: StepIO) -> list[Array]:
        seen = np.arange(step.positions[-1] + 1)
        assert len(seen) <= self.capacities[0], "compiled code would write past the cache"
        entry = DECODE if len(step.positions) == 1 else STEP
        arguments = step.inputs | step.source | self.tensors | {SEEN: seen}
        results = self._program.call(entry, arguments, ["logits", *step.taps])
        step.logits[...] = self.read(results[0])
        return [self.read(result).copy() for result in results[1:]]
