"""IREE behind the engine."""

from edgellm.bundle.folder import Bundle
from edgellm.bundle.graphs import ENCODE, is_residual_name
from edgellm.bundle.manifest import Provider
from edgellm.errors import EdgellmError, RunFailed, summary
from edgellm.runtime.backends.inputs import StepInputs
from edgellm.runtime.backends.iree.program import Program
from edgellm.runtime.backends.iree.state import IreeState
from edgellm.runtime.cache.state import Inputs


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
        self.inputs = StepInputs(bundle, {name for entry in entry_points for name in entry.inputs})

    def new_state(self, slots: int) -> IreeState:
        return IreeState(self._manifest, self._program, self._provider)

    def encode(self, step: Inputs, taps: bool = False) -> Inputs:
        outputs = self.read_source(step, taps)
        return {name: self._program.download(x).copy() for name, x in outputs.items()}

    def read_source(self, step: Inputs, taps: bool = False) -> Inputs:
        outputs = self._program.entry_points[ENCODE].outputs
        names = [name for name in outputs if taps or not is_residual_name(name)]
        return dict(zip(names, self._program.call(ENCODE, self.inputs(step), names), strict=True))

    def failure(self, what: str, error: Exception) -> EdgellmError:
        if isinstance(error, EdgellmError):
            return error
        return RunFailed(f"IREE cannot {what}: {summary(error)}")
