"""The execution providers: how each opens a graph, and why it may not run on this machine."""

import contextlib
import ctypes
import io
from importlib import import_module
from pathlib import Path
from typing import Any

from edgellm.devices import nvidia
from edgellm.errors import EdgellmError, RunFailed, summary
from edgellm.runtime.backends import captures
from edgellm.runtime.backends.libraries import onnxruntime, wheel_conflict
from edgellm.runtime.backends.onnx.session import session_options

# Flash, memory-efficient and plain attention. cuDNN's plans for 40 ms at each new length of step.
_ATTENTION_KERNELS = 1 | 2 | 16
_CUDA_WHEEL = (
    "Run `pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install "
    '"onnxruntime-gpu[cuda,cudnn]>=1.32"`. JetPack 6 needs Jetson AI Lab\'s 1.23 wheel instead.'
)

Onnx = bytes | str  # a graph, or its path


class Unavailable(RunFailed):
    """A provider cannot run on this machine."""


class ExecutionProvider:
    """The CPU's, and what the others change."""

    title = "The CPU provider"
    onnxruntime_name = "CPUExecutionProvider"
    package = "onnxruntime"
    iree_driver = "local-task"
    is_gpu = False
    captures_graphs = False
    min_draft_tokens = 1  # that are worth a step to verify

    def check(self) -> None:
        """Raise for all that can be known without opening a graph."""

    def open_session(self, graph: Onnx, options: Any, capture: bool = False, **more: Any) -> Any:
        return self._session(graph, options, [self.onnxruntime_name], **more)

    def failure(self, what: str, error: BaseException) -> EdgellmError:
        """One of ONNX Runtime's errors, with the repair if it is a fault of the installation."""
        if isinstance(error, EdgellmError):
            return error
        known = self._diagnose(str(error))
        return known or RunFailed(f"ONNX Runtime cannot {what}: {summary(error)}")

    def unavailable(self, cause: str, repair: str) -> Unavailable:
        return Unavailable(f"{self.title} cannot run here: {cause}. {repair}")

    def _session(self, graph: Onnx, options: Any, providers: Any, **more: Any) -> Any:
        session = onnxruntime().InferenceSession(
            graph, options, providers, enable_fallback=False, **more
        )
        # ONNX Runtime only logs a provider that it could not load, and goes on without it.
        if self.onnxruntime_name not in session.get_providers():
            raise self._not_loaded("ONNX Runtime did not load it")
        return session

    def _not_loaded(self, cause: str) -> Unavailable:
        return self.unavailable(cause, f"Reinstall {self.package}.")

    def _diagnose(self, message: str) -> Unavailable | None:
        return None


class _Cuda(ExecutionProvider):
    title = "CUDA"
    onnxruntime_name = "CUDAExecutionProvider"
    iree_driver = "cuda"
    is_gpu = True
    captures_graphs = True
    # A step with draft tokens is no CUDA graph, and takes as long as two to four that are.
    min_draft_tokens = 4
    _is_checked = False

    def check(self) -> None:
        if self._is_checked:
            return
        try:
            nvidia.first_gpu()
        except nvidia.NoGpu as error:
            raise self.unavailable(str(error), "Install the driver, or use the CPU.") from error
        if self.onnxruntime_name not in onnxruntime().get_available_providers():
            if conflict := wheel_conflict():
                raise self.unavailable("the CPU's wheel is in use", conflict)
            raise self.unavailable("this ONNX Runtime was built without it", _CUDA_WHEEL)
        onnxruntime().set_default_logger_severity(3)  # every ScatterND would log a warning
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each library that it misses
            onnxruntime().preload_dlls()  # finds those that pip installed
        # On a graph of its own: ours would fail on the ops that only CUDA has, and hide the cause.
        example = import_module("onnxruntime.datasets").get_example("sigmoid.onnx")
        try:
            self.open_session(example, session_options((), None, threads=1))
        except Unavailable:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            known = self._diagnose(str(error))
            raise known or self.unavailable(summary(error), _CUDA_WHEEL) from error
        self._is_checked = True

    def open_session(self, graph: Onnx, options: Any, capture: bool = False, **more: Any) -> Any:
        settings = {
            "arena_extend_strategy": "kSameAsRequested",  # a board cannot spare a doubling
            "use_tf32": "0",
            "sdpa_kernel": str(_ATTENTION_KERNELS),
            "enable_cuda_graph": str(int(capture)),
        }
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        with captures.exclusive():
            session = self._session(graph, options, [(self.onnxruntime_name, settings)], **more)
        captures.free_between_captures(session)
        return session

    def _not_loaded(self, cause: str) -> Unavailable:
        folder = Path(onnxruntime().__file__ or "").with_name("capi")
        try:
            ctypes.CDLL(str(folder / "libonnxruntime_providers_cuda.so"))
        except OSError as error:
            cause = summary(error)
        return self.unavailable(
            cause,
            'Run `pip install "onnxruntime-gpu[cuda,cudnn]"`, or on a Jetson '
            "`sudo apt install nvidia-jetpack`.",
        )

    def _diagnose(self, message: str) -> Unavailable | None:
        if "no kernel image" in message:
            return self.unavailable(f"this build has no code for {nvidia.first_gpu()}", _CUDA_WHEEL)
        if "driver version is insufficient" in message:
            repair = "Upgrade the driver, or install an onnxruntime-gpu built for an older CUDA."
            return self.unavailable("the NVIDIA driver is older than ONNX Runtime's CUDA", repair)
        return None


class _WebGpu(ExecutionProvider):
    title = "WebGPU"
    onnxruntime_name = "WebGpuExecutionProvider"
    package = "onnxruntime-ep-webgpu"
    iree_driver = "vulkan"
    is_gpu = True
    _is_registered = False

    def check(self) -> None:
        self._device()

    def open_session(self, graph: Onnx, options: Any, capture: bool = False, **more: Any) -> Any:
        options.add_provider_for_devices([self._device()], {"enableMatmulFp32Accumulation": "1"})
        return self._session(graph, options, None, **more)

    def _device(self) -> Any:
        if not self._is_registered:
            self._register()
        for device in onnxruntime().get_ep_devices():
            if device.ep_name == self.onnxruntime_name:
                return device
        raise self._no_adapter()

    def _register(self) -> None:
        try:
            import onnxruntime_ep_webgpu as plugin
        except ModuleNotFoundError as error:
            repair = 'In edgellm\'s source folder, run `pip install ".[webgpu]"`.'
            raise self.unavailable("its provider is not installed", repair) from error
        try:
            onnxruntime().register_execution_provider_library("edgellm", plugin.get_library_path())
        except Exception as error:  # ONNX Runtime's errors share no base class
            repair = "Run `pip install --upgrade onnxruntime onnxruntime-ep-webgpu`."
            raise self.unavailable(summary(error), repair) from error
        self._is_registered = True

    def _diagnose(self, message: str) -> Unavailable | None:
        return self._no_adapter() if "adapter" in message.lower() else None

    def _no_adapter(self) -> Unavailable:
        return self.unavailable(
            "it found no GPU",
            "On Linux, install the GPU's Vulkan driver and loader, such as Debian's "
            "mesa-vulkan-drivers and libvulkan1.",
        )


EXECUTION_PROVIDERS = {"cpu": ExecutionProvider(), "cuda": _Cuda(), "webgpu": _WebGpu()}
