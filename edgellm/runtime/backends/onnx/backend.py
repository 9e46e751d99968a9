"""ONNX Runtime behind the engine."""

import re
from collections.abc import Mapping
from functools import partial

from edgellm.bundle.folder import Bundle, damaged
from edgellm.bundle.graphs import is_residual_name
from edgellm.bundle.manifest import ENCODER, GRAPH, WEIGHTS, Provider
from edgellm.devices.profiles import version_of
from edgellm.errors import EdgellmError
from edgellm.runtime.backends.libraries import kernel_library, kernel_set, onnxruntime
from edgellm.runtime.backends.onnx.graph import Graph
from edgellm.runtime.backends.onnx.session import failure
from edgellm.runtime.cache.cpu_state import State
from edgellm.runtime.cache.device_state import Device, DeviceState
from edgellm.runtime.cache.state import Inputs

_SUPPLIED = re.compile(r"last|end|(places|held|source)\.\d+")  # by a GPU's state, or an encoder


class OnnxBackend:
    name = "ONNX Runtime"

    def __init__(
        self,
        bundle: Bundle,
        provider: Provider,
        threads: int,
        copy_weights: bool,
        graphs: Mapping[str, bytes],
        shares_cores: bool,
    ) -> None:
        self._manifest = manifest = bundle.manifest
        self._provider: Provider = provider
        _check_version(bundle)
        if bundle.weights.resolve().parent != (bundle.folder / GRAPH).resolve().parent:
            raise EdgellmError(
                f"{WEIGHTS} in {bundle.folder} is a link to another folder, which ONNX Runtime "
                "will not follow. Copy the bundle with `cp -rL`."
            )

        library = kernel_library(provider)
        self.kernels, generates = kernel_set(provider), manifest.task == "text-generation"
        # The function bodies loop, which a CUDA graph cannot.
        capture = (
            provider == "cuda" and generates and not graphs and bool(library or not manifest.ops)
        )
        settings = (provider, library, threads, copy_weights)
        self._graph = self._encoder = Graph(
            bundle, graphs.get(GRAPH, GRAPH), *settings, shares_cores, capture
        )
        if manifest.task == "text2text":
            self._encoder = Graph(
                bundle, graphs.get(ENCODER, ENCODER), *settings, shares_cores=True
            )
        self.inputs, self.cuda_graphs = self._graph.inputs, self._graph.cuda_graphs
        self._device = None
        if manifest.provider != "cpu":
            self._device = Device(manifest, self._graph.session, provider, self.cuda_graphs)
        state = {name for name in self.inputs.others if not _SUPPLIED.fullmatch(name)}
        if state != {spec.name for spec in manifest.state}:
            raise damaged(
                bundle.folder, "its manifest and its graph list different state or tables"
            )

    def new_state(self, slots: int) -> State | DeviceState:
        if self._device:
            return DeviceState(self._device)
        return State(self._manifest, self._graph.session, slots)

    def encode(self, step: Inputs, taps: bool = False) -> Inputs:
        session = self._encoder.session
        names = [x.name for x in session.get_outputs() if taps or not is_residual_name(x.name)]
        run = partial(session.run, names, self._encoder.inputs(step))
        return dict(zip(names, self._device.call(run) if self._device else run(), strict=True))

    def read_source(self, step: Inputs) -> Inputs:
        place = self._device.upload if self._device else onnxruntime().OrtValue.ortvalue_from_numpy
        return {name: place(array) for name, array in self.encode(step).items()}

    def failure(self, what: str, error: Exception) -> EdgellmError:
        return failure(self._provider, what, error)


def _check_version(bundle: Bundle) -> None:
    needed, installed = bundle.manifest.min_onnxruntime, onnxruntime().__version__
    if needed and version_of(installed) < needed:
        raise EdgellmError(
            f"{bundle.folder} needs ONNX Runtime {needed[0]}.{needed[1]} or later, and "
            f"{installed} is installed. Upgrade it."
        )
