"""Opening a graph on a provider, or saying why that provider cannot run here."""

import contextlib
import ctypes
import functools
import io
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from edgellm.bundle.manifest import Provider
from edgellm.devices import nvidia
from edgellm.errors import EdgellmError, RunFailed, summary
from edgellm.runtime.backends.libraries import onnxruntime, wheel_conflict
from edgellm.runtime.backends.onnx import captures

NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_TITLES = {"cpu": "The CPU provider", "cuda": "CUDA", "webgpu": "WebGPU"}
# Flash, memory-efficient and plain attention. cuDNN's plans for 40 ms at each new length of step.
_ATTENTION_KERNELS = 1 | 2 | 16


class Unavailable(RunFailed):
    """A provider cannot run on this machine."""

    def __init__(self, provider: Provider, cause: str, repair: str) -> None:
        super().__init__(f"{_TITLES[provider]} cannot run here: {cause}. {repair}")


def session_options(ops: Iterable[str], library: Path | None, threads: int) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures reach us as exceptions
    if library:
        options.add_session_config_entry("edgellm.ops", ",".join(ops))
        options.add_session_config_entry("edgellm.threads", str(threads))
        options.register_custom_ops_library(str(library))
    return options


def check_provider(provider: Provider) -> None:
    """All that can be known without opening a graph."""
    if provider == "cuda":
        _check_cuda()
    elif provider == "webgpu":
        _webgpu_device()


def open_session(
    graph: bytes | str, options: Any, provider: Provider, cuda_graphs: bool = False, **more: Any
) -> Any:
    providers: list[Any] | None = [NAMES["cpu"]]
    if provider == "cuda":
        # By default the arena doubles, which a board's memory cannot spare.
        settings = {"arena_extend_strategy": "kSameAsRequested", "use_tf32": "0"}
        settings["sdpa_kernel"] = str(_ATTENTION_KERNELS)
        providers = [(NAMES["cuda"], settings | {"enable_cuda_graph": str(int(cuda_graphs))})]
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    elif provider == "webgpu":
        options.add_provider_for_devices([_webgpu_device()], {"enableMatmulFp32Accumulation": "1"})
        providers = None
    with captures.exclusive() if provider == "cuda" else contextlib.nullcontext():
        session = onnxruntime().InferenceSession(
            graph, options, providers, enable_fallback=False, **more
        )
    if provider == "cuda":
        captures.free_between_captures(session)
    # ONNX Runtime only logs a provider that it could not load, and goes on without it.
    if NAMES[provider] not in session.get_providers():
        raise _not_loaded(provider)
    return session


def failure(provider: Provider, what: str, error: BaseException) -> EdgellmError:
    """One of ONNX Runtime's errors, with the repair if it is a fault of the installation."""
    if isinstance(error, EdgellmError):
        return error
    if provider == "cuda" and "no kernel image" in str(error):
        gpu = nvidia.first_gpu()
        return Unavailable(
            provider,
            f"this build has no code for {gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})",
            _cuda_wheel(),
        )
    if provider == "cuda" and "driver version is insufficient" in str(error):
        repair = "Upgrade the driver, or install an onnxruntime-gpu built for an older CUDA."
        return Unavailable(provider, "the NVIDIA driver is older than ONNX Runtime's CUDA", repair)
    if provider == "webgpu" and "adapter" in str(error).lower():
        return _no_adapter()
    return RunFailed(f"ONNX Runtime cannot {what}: {summary(error)}")


def _cuda_wheel() -> str:
    return (
        "Run `pip uninstall -y onnxruntime onnxruntime-gpu`, then `pip install "
        '"onnxruntime-gpu[cuda,cudnn]>=1.32"`. JetPack 6 needs Jetson AI Lab\'s 1.23 wheel instead.'
    )


@functools.cache
def _check_cuda() -> None:
    try:
        nvidia.first_gpu()
    except nvidia.NoGpu as error:
        raise Unavailable("cuda", str(error), "Install the driver, or use the CPU.") from error
    if NAMES["cuda"] not in onnxruntime().get_available_providers():
        if conflict := wheel_conflict():
            raise Unavailable("cuda", "the CPU's wheel is in use", conflict)
        raise Unavailable("cuda", "this ONNX Runtime was built without it", _cuda_wheel())
    onnxruntime().set_default_logger_severity(3)  # every ScatterND would log a warning
    with contextlib.redirect_stdout(io.StringIO()):  # it prints each library that it misses
        onnxruntime().preload_dlls()  # finds those that pip installed
    # On a graph of its own: ours would fail on the ops that only CUDA has, and hide the cause.
    example = import_module("onnxruntime.datasets").get_example("sigmoid.onnx")
    try:
        open_session(example, session_options((), None, threads=1), "cuda")
    except Exception as error:  # ONNX Runtime's errors share no base class
        known = failure("cuda", "start", error)
        unknown = Unavailable("cuda", summary(error), _cuda_wheel())
        raise (known if isinstance(known, Unavailable) else unknown) from error


def _not_loaded(provider: Provider) -> Unavailable:
    cause = "ONNX Runtime did not load it"
    if provider != "cuda":
        return Unavailable(provider, cause, "Reinstall onnxruntime-ep-webgpu.")
    folder = Path(onnxruntime().__file__ or "").with_name("capi")
    try:
        ctypes.CDLL(str(folder / "libonnxruntime_providers_cuda.so"))
    except OSError as error:
        cause = summary(error)
    return Unavailable(
        provider,
        cause,
        'Run `pip install "onnxruntime-gpu[cuda,cudnn]"`, or on a Jetson '
        "`sudo apt install nvidia-jetpack`.",
    )


def _no_adapter() -> Unavailable:
    return Unavailable(
        "webgpu",
        "it found no GPU",
        "On Linux, install the GPU's Vulkan driver and loader, such as Debian's "
        "mesa-vulkan-drivers and libvulkan1.",
    )


@functools.cache
def _register_webgpu() -> None:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ModuleNotFoundError as error:
        repair = 'In edgellm\'s source folder, run `pip install ".[webgpu]"`.'
        raise Unavailable("webgpu", "its provider is not installed", repair) from error
    try:
        onnxruntime().register_execution_provider_library("edgellm", plugin.get_library_path())
    except Exception as error:  # ONNX Runtime's errors share no base class
        repair = "Run `pip install --upgrade onnxruntime onnxruntime-ep-webgpu`."
        raise Unavailable("webgpu", summary(error), repair) from error


def _webgpu_device() -> Any:
    _register_webgpu()
    for device in onnxruntime().get_ep_devices():
        if device.ep_name == NAMES["webgpu"]:
            return device
    raise _no_adapter()


def bind_inputs(binding: Any, inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        is_array = isinstance(value, np.ndarray)
        (binding.bind_cpu_input if is_array else binding.bind_ortvalue_input)(name, value)
