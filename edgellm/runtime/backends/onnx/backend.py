"""ONNX Runtime behind the engine."""

from functools import partial

from edgellm.bundle.folder import Bundle, damaged
from edgellm.bundle.graphs import is_residual_name
from edgellm.bundle.manifest import ENCODER, GRAPH, WEIGHTS
from edgellm.devices.profiles import version_of
from edgellm.errors import EdgellmError
from edgellm.runtime.backends import captures
from edgellm.runtime.backends.libraries import kernel_set, onnxruntime
from edgellm.runtime.backends.onnx.gpu_buffers import Device, GpuBuffers
from edgellm.runtime.backends.onnx.graph import Graph, Settings
from edgellm.runtime.backends.onnx.host_buffers import HostBuffers
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS
from edgellm.runtime.cache.buffers import Buffers
from edgellm.runtime.cache.state import Buffer, Inputs


class OnnxBackend:
    name = "ONNX Runtime"

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self._manifest = manifest = bundle.manifest
        self.failure = EXECUTION_PROVIDERS[settings.provider].failure
        installed = onnxruntime().__version__
        if (needed := manifest.min_onnxruntime) and version_of(installed) < needed:
            raise EdgellmError(
                f"{bundle.folder} needs ONNX Runtime {needed[0]}.{needed[1]} or later, and "
                f"{installed} is installed. Upgrade it."
            )
        if bundle.weights.resolve().parent != (bundle.folder / GRAPH).resolve().parent:
            raise EdgellmError(
                f"{WEIGHTS} in {bundle.folder} is a link to another folder, which ONNX Runtime "
                "will not follow. Copy the bundle with `cp -rL`."
            )

        self.kernels = kernel_set(settings.provider)
        self._graph = Graph(bundle, GRAPH, settings)
        has_encoder = manifest.task == "text2text"
        self._encoder = Graph(bundle, ENCODER, settings) if has_encoder else self._graph
        self.inputs = self._graph.inputs
        self.cuda_graphs = self._graph.cuda_graphs
        if self.inputs.state != {spec.name for spec in manifest.state}:
            raise damaged(
                bundle.folder, "its manifest and its graph list different state or tables"
            )
        # A GPU's graph has its layout of the cache wherever it runs.
        is_for_gpu = EXECUTION_PROVIDERS[manifest.provider].is_gpu
        self._device = Device(self._graph, settings.provider) if is_for_gpu else None

    def new_buffers(self, slots: int) -> Buffers:
        if self._device:
            return captures.on_device_thread(GpuBuffers, self._manifest, self._device)
        return HostBuffers(self._manifest, self._graph.session, slots)

    def encode(self, step: Inputs, taps: bool = False) -> Inputs:
        session = self._encoder.session
        names = [x.name for x in session.get_outputs() if taps or not is_residual_name(x.name)]
        run = partial(session.run, names, self._encoder.inputs(step))
        outputs = captures.on_device_thread(run) if self._device else run()
        return dict(zip(names, outputs, strict=True))

    def read_source(self, step: Inputs) -> dict[str, Buffer]:
        place = self._device.upload if self._device else onnxruntime().OrtValue.ortvalue_from_numpy
        return {name: place(array) for name, array in self.encode(step).items()}
