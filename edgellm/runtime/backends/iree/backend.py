"""IREE behind the engine."""

from collections import ChainMap

from edgellm.bundle.folder import Bundle
from edgellm.bundle.graphs import ENCODE, is_residual_name
from edgellm.bundle.manifest import Provider
from edgellm.errors import EdgellmError, RunFailed, summary
from edgellm.runtime.backends.inputs import StepInputs
from edgellm.runtime.backends.iree.buffers import IreeBuffers
from edgellm.runtime.backends.iree.program import Program
from edgellm.runtime.cache.state import Buffer, Inputs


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
