"""IREE behind the engine, and one sequence's tensors on its device."""

from collections import ChainMap

import numpy as np

from edgellm.bundle.folder import Bundle
from edgellm.bundle.graphs import DECODE, ENCODE, SEEN, STEP, is_residual_name
from edgellm.bundle.manifest import Manifest, Provider
from edgellm.errors import EdgellmError, RunFailed, summary
from edgellm.runtime.backends.inputs import StepInputs
from edgellm.runtime.backends.iree.program import Program
from edgellm.runtime.cache.buffers import Buffers, StepIO, padded
from edgellm.runtime.cache.state import Array, Buffer, Inputs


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


class IreeBackend:
    name = "IREE"
    kernels: str | None = None

    def __init__(self, bundle: Bundle, provider: Provider, threads: int) -> None:
        self._manifest = bundle.manifest
        self._provider: Provider = provider
        try:
            self._program = Program(bundle, provider, threads)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self.failure(f"load {bundle.folder}", error) from error
        entry_points = self._program.entry_points.values()
        names = {name for entry in entry_points for name in entry.inputs}
        declared = dict(ChainMap(*bundle.manifest.graphs.values()))
        self.inputs = StepInputs(bundle, names, declared)

    def new_buffers(self, slots: int) -> IreeBuffers:
        return IreeBuffers(self._manifest, self._provider, self._program)

    def encode(self, step: Inputs, taps: bool = False) -> Inputs:
        outputs = self.read_source(step, taps)
        return {name: self._program.download(x).copy() for name, x in outputs.items()}

    def read_source(self, step: Inputs, taps: bool = False) -> dict[str, Buffer]:
        outputs = self._program.entry_points[ENCODE].outputs
        names = [name for name in outputs if taps or not is_residual_name(name)]
        return dict(zip(names, self._program.call(ENCODE, self.inputs(step), names), strict=True))

    def failure(self, what: str, error: Exception) -> EdgellmError:
        if isinstance(error, EdgellmError):
            return error
        return RunFailed(f"IREE cannot {what}: {summary(error)}")
