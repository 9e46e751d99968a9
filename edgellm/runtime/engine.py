"""One step of a bundle's graph on ONNX Runtime, with its state bound in place."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.folder import Bundle, damaged
from edgellm.bundle.manifest import GRAPH, WEIGHTS
from edgellm.bundle.rows import WeightsReader
from edgellm.devices import host
from edgellm.errors import EdgellmError, summary, whole_number
from edgellm.runtime.session import kernel_library, onnxruntime, session_options
from edgellm.runtime.state import State

PROVIDERS = ("auto", "cpu", "cuda", "webgpu")
_MAX_THREADS = 1024
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

Ids = NDArray[np.int64]
Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Step:
    """Packed tokens of one or more sequences. Each field but `wanted` has an entry per token."""

    ids: Ids
    slots: Ids
    positions: Ids
    lengths: Ids  # of the token's sequence, once all that was fed with it is in
    wanted: Ids  # the tokens that get logits; never empty


@dataclass(frozen=True)
class BoundState:
    state: State
    binding: Any


class Engine:
    def __init__(
        self,
        bundle: Bundle,
        provider: str,
        threads: int | None,
        *,
        copy_weights: bool = True,
        graph: bytes | None = None,
    ) -> None:
        """Without `copy_weights`, ONNX Runtime may not repack weights for its own operators.

        `graph` stands in for the bundle's own, on the same weights.
        """
        self.manifest = manifest = bundle.manifest
        self.provider = _checked_provider(bundle, provider)
        threads = host.default_threads() if threads is None else threads
        self.threads = whole_number("threads", threads, 1, _MAX_THREADS)
        _check_version(bundle)
        if (bundle.folder / WEIGHTS).resolve().parent != (bundle.folder / GRAPH).resolve().parent:
            raise EdgellmError(
                f"{WEIGHTS} in {bundle.folder} is a link to another folder, which ONNX Runtime "
                "will not follow. Copy the bundle with `cp -rL`."
            )

        library = kernel_library()
        self.native = library is not None
        try:
            options = session_options(manifest.ops, library, self.threads)
            if not copy_weights:
                options.add_session_config_entry("session.disable_prepacking", "1")
            if graph:
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(bundle.folder.resolve()))
            self._session = onnxruntime().InferenceSession(
                graph or str(bundle.folder / GRAPH),
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=None if copy_weights else ["ConstantFolding"],
                enable_fallback=False,
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise EdgellmError(
                f"ONNX Runtime cannot load {bundle.folder}: {summary(error)}"
            ) from error

        inputs = {value.name for value in self._session.get_inputs()}
        self._step_inputs = sorted(inputs & set(Step.__annotations__))
        self._reader = WeightsReader(bundle.folder)
        tables = (name for name in manifest.host_tables if name in manifest.tensors)
        self._tables = {f"{name}.rows": manifest.tensors[name] for name in tables}
        if inputs - set(self._step_inputs) != {*self._tables, *(s.name for s in manifest.state)}:
            raise damaged(
                bundle.folder, "its manifest and its graph list different state or tables"
            )

    def new_state(self, slots: int = 1) -> BoundState:
        state, binding = State(self.manifest, slots), self._session.io_binding()
        for name, tensor in state.tensors.items():
            value = onnxruntime().OrtValue.ortvalue_from_numpy(tensor)
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(f"{name}.next", value)
        return BoundState(state, binding)

    def run(self, step: Step, bound: BoundState, logits: Logits) -> None:
        """Advance the state, and fill `logits`, which is [wanted, vocabulary]."""
        binding = bound.binding
        inputs = {name: getattr(step, name) for name in self._step_inputs}
        for name, table in self._tables.items():
            inputs[name] = self._reader.rows(table, ((i, i + 1) for i in step.ids.tolist()))
        try:
            for name, value in inputs.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise EdgellmError(f"ONNX Runtime cannot run the bundle: {summary(error)}") from error
        if not np.isfinite(logits).all():
            raise EdgellmError(
                "The model's logits are not finite: a value overflowed. Export it in fp32."
            )

    def run_tapped(self, step: Step, logits: Logits, outputs: list[str]) -> list[Logits]:
        """Run a first step, and also return these outputs of the graph."""
        bound = self.new_state()
        for name in outputs:
            bound.binding.bind_output(name)
        self.run(step, bound, logits)
        values = bound.binding.get_outputs()[len(bound.state.tensors) :][: len(outputs)]
        return [value.numpy().copy() for value in values]


def _checked_provider(bundle: Bundle, provider: str) -> str:
    built_for = bundle.manifest.provider
    if provider not in PROVIDERS:
        raise EdgellmError(f"Unknown provider {provider!r}. Choose from {', '.join(PROVIDERS)}.")
    if provider not in {"auto", built_for}:
        raise EdgellmError(
            f"{bundle.folder} is built for {built_for}, and this edgellm cannot build for "
            f"{provider}. Use the provider {built_for} or auto."
        )
    return built_for


def _check_version(bundle: Bundle) -> None:
    needed, installed = bundle.manifest.min_onnxruntime, onnxruntime().__version__
    if tuple(int(part) for part in installed.split(".")[:2]) < needed:
        raise EdgellmError(
            f"{bundle.folder} needs ONNX Runtime {needed[0]}.{needed[1]} or later, and "
            f"{installed} is installed. Upgrade it."
        )
