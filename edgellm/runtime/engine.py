"""One step of a bundle's graph on ONNX Runtime, with its state bound in place."""

import logging
import re
from dataclasses import dataclass
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.folder import Bundle, damaged
from edgellm.bundle.manifest import GRAPH, STEP_INPUTS, WEIGHTS, Provider, rows_input
from edgellm.bundle.rows import WeightsReader
from edgellm.devices import host, nvidia
from edgellm.devices.profiles import version_of
from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.device_state import Device, DeviceState
from edgellm.runtime.libraries import kernel_library, onnxruntime
from edgellm.runtime.session import (
    Unavailable,
    check_provider,
    failure,
    open_session,
    session_options,
)
from edgellm.runtime.state import State

PROVIDERS = ("auto", *get_args(Provider))
_MAX_THREADS = 1024
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_CACHE_INPUTS = re.compile(r"last|end|(places|held)\.\d+")  # that a GPU's state supplies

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

    @classmethod
    def of(cls, ids: Ids, start: int, end: int, wanted: int, slot: int = 0) -> "Step":
        """Tokens of one sequence from position `start`, with logits for the last `wanted`."""
        rows = np.arange(len(ids), dtype=np.int64)
        slots, lengths = np.full_like(rows, slot), np.full_like(rows, end)
        return cls(ids, slots, rows + start, lengths, rows[-wanted:])


def open_engine(bundle: Bundle, provider: str, threads: int | None) -> "Engine":
    """`auto` is the bundle's own provider, or the CPU where that cannot run."""
    built_for = bundle.manifest.provider
    if provider not in PROVIDERS:
        raise EdgellmError(f"Unknown provider {provider!r}. Choose from {', '.join(PROVIDERS)}.")
    try:
        return _open_on(
            bundle, built_for if provider == "auto" else cast(Provider, provider), threads
        )
    except Unavailable as error:
        if provider != "auto":
            raise
        logging.getLogger("edgellm").warning(
            "Using the CPU, which is slow for a bundle built for %s. %s", built_for, error
        )
        return _open_on(bundle, "cpu", threads)


def _open_on(bundle: Bundle, provider: Provider, threads: int | None) -> "Engine":
    manifest = bundle.manifest
    check_provider(provider)
    if provider not in {"cpu", manifest.provider}:
        raise EdgellmError(
            f"{bundle.folder} is built for {manifest.provider}. Rebuild it with "
            f"`edgellm export {bundle.folder} -o DIR --device {provider}`."
        )
    free = nvidia.available_memory() if provider == "cuda" else host.available_memory()
    if manifest.required_bytes > free:
        raise EdgellmError(
            f"{bundle.folder} needs {manifest.required_bytes:,} bytes for its weights, and "
            f"{free:,} are free. Free some memory, or see what fits with `edgellm plan`."
        )
    engine = Engine(bundle, provider, threads)
    if provider != "cpu":  # a provider may load, and still have no code for this GPU
        state = engine.new_state()
        state.make_room(0, 0, 1)
        logits = np.empty((1, manifest.vocab_size), np.float32)
        engine.run(Step.of(np.zeros(1, np.int64), 0, 1, 1), state, logits, check=False)
    return engine


class Engine:
    def __init__(
        self,
        bundle: Bundle,
        provider: Provider,
        threads: int | None,
        *,
        copy_weights: bool = True,
        graph: bytes | None = None,
    ) -> None:
        """Without `copy_weights`, ONNX Runtime may not repack weights for its own operators.

        `graph` stands in for the bundle's own, on the same weights.
        """
        self.manifest = manifest = bundle.manifest
        self.provider: Provider = provider
        threads = host.default_threads() if threads is None else threads
        self.threads = whole_number("threads", threads, 1, _MAX_THREADS)
        _check_version(bundle)
        if (bundle.folder / WEIGHTS).resolve().parent != (bundle.folder / GRAPH).resolve().parent:
            raise EdgellmError(
                f"{WEIGHTS} in {bundle.folder} is a link to another folder, which ONNX Runtime "
                "will not follow. Copy the bundle with `cp -rL`."
            )

        library = kernel_library(provider)
        self.native = library is not None

        def session(cuda_graphs: bool) -> Any:
            options = session_options(manifest.ops, library if manifest.ops else None, self.threads)
            if not copy_weights:
                options.add_session_config_entry("session.disable_prepacking", "1")
            if graph:
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(bundle.folder.resolve()))
            skipped = None if copy_weights else ["ConstantFolding"]
            source = graph or str(bundle.folder / GRAPH)
            return open_session(source, options, provider, cuda_graphs, disabled_optimizers=skipped)

        # The function bodies loop, which a CUDA graph cannot.
        self.cuda_graphs = provider == "cuda" and not graph and (self.native or not manifest.ops)
        try:
            try:
                self._session = session(self.cuda_graphs)
            except Exception as error:
                if not self.cuda_graphs or "graph capture" not in str(error).lower():
                    raise
                self.cuda_graphs, self._session = False, session(False)  # a node is on the CPU
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise failure(provider, f"load {bundle.folder}", error) from error

        self._device = None
        if manifest.provider != "cpu":
            self._device = Device(manifest, self._session, provider, self.cuda_graphs)
        inputs = {value.name for value in self._session.get_inputs()}
        self._step_inputs = [n for n in STEP_INPUTS if n in inputs or self._device]
        self._reader = WeightsReader(bundle.folder)
        self._tables = {
            rows_input(name, key): (manifest.tensors[name], key)
            for name in manifest.host_tables
            for key in STEP_INPUTS
            if name in manifest.tensors and rows_input(name, key) in inputs
        }
        others = {name for name in inputs - set(STEP_INPUTS) if not _CACHE_INPUTS.fullmatch(name)}
        expected = {*self._tables, *(spec.name for spec in manifest.state)}
        if others != expected or len(self._tables) < len(manifest.host_tables):
            raise damaged(
                bundle.folder, "its manifest and its graph list different state or tables"
            )

    def new_state(self, slots: int = 1) -> State | DeviceState:
        """A GPU's graph takes one sequence, so its state has one slot."""
        if self._device:
            return DeviceState(self._device)
        return State(self.manifest, self._session, slots)

    def run(
        self,
        step: Step,
        state: State | DeviceState,
        logits: Logits,
        taps: list[str] | None = None,
        check: bool = True,
    ) -> list[Logits]:
        """Advance the state, and fill `logits`, which is [wanted, vocabulary].

        `taps` names further outputs of the graph to return.
        """
        inputs = {name: getattr(step, name) for name in self._step_inputs}
        for name, (table, key) in self._tables.items():
            rows = getattr(step, key).tolist()
            inputs[name] = self._reader.rows(table, ((i, i + 1) for i in rows))
        try:
            tapped = state.run(inputs, logits, taps or [])
        except Exception as error:
            raise failure(self.provider, "run the bundle", error) from error
        if check and not np.isfinite(logits).all():
            way_out = "Export it in fp32."
            if self.manifest.activations == "fp16":
                way_out = "Rebuild it for a device profile with fp32 activations."
            raise EdgellmError(f"The model's logits are not finite: a value overflowed. {way_out}")
        return tapped


def _check_version(bundle: Bundle) -> None:
    needed, installed = bundle.manifest.min_onnxruntime, onnxruntime().__version__
    if version_of(installed) < needed:
        raise EdgellmError(
            f"{bundle.folder} needs ONNX Runtime {needed[0]}.{needed[1]} or later, and "
            f"{installed} is installed. Upgrade it."
        )
