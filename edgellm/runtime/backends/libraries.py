"""Finding ONNX Runtime, and our kernels for it."""

import ctypes
import functools
import itertools
import os
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

from edgellm.bundle.manifest import Provider
from edgellm.errors import EdgellmError, summary

_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_CPU_LIBRARY = "libedgellm_kernels.so"
_GPU_LIBRARIES = {"cuda": "libedgellm_cuda.so"}  # other providers leave our ops to the CPU


def onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        if error.name != "onnxruntime":
            raise EdgellmError(
                f"ONNX Runtime cannot be imported: {summary(error)}. If it was built for NumPy 1, "
                'as on JetPack 6, run `pip install "numpy<2"`; or else reinstall it.'
            ) from error
        raise EdgellmError(
            "ONNX Runtime is not installed. Run `pip install onnxruntime`, or install edgellm "
            "with its `cpu` or `cuda` extra."
        ) from error
    if not hasattr(onnxruntime, "InferenceSession"):
        raise EdgellmError(
            "ONNX Runtime's files are gone, which happens when one of its two wheels is removed. "
            "Run `pip install --force-reinstall --no-deps` on the one that is left."
        )
    return onnxruntime


def wheel_conflict() -> str | None:
    """The two wheels install into one folder, so each overwrites the other."""
    cpu, gpu = ({str(d.locate_file("")) for d in metadata.distributions(name=w)} for w in _WHEELS)
    if not cpu & gpu:
        return None
    return (
        "Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other. Run "
        "`pip uninstall -y onnxruntime onnxruntime-gpu`, then install only one."
    )


def kernel_library(provider: Provider = "cpu") -> Path | None:
    """The native kernels, unless they were not built or EDGELLM_KERNELS=0."""
    if _choice() == "0":
        return None
    return _built(_GPU_LIBRARIES.get(provider, _CPU_LIBRARY))


@functools.cache
def cpu_library() -> ctypes.CDLL | None:
    """Whatever EDGELLM_KERNELS says."""
    if not (path := _built(_CPU_LIBRARY)):
        return None
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise EdgellmError(
            f"The kernel library cannot be loaded: {summary(error)}. Reinstall edgellm."
        ) from error
    library.edgellm_kernel_set.argtypes = [ctypes.c_size_t]
    library.edgellm_kernel_set.restype = ctypes.c_char_p
    return library


def kernel_sets() -> tuple[str, ...]:
    """The instruction sets that we have kernels for and this CPU runs, the best first."""
    library = cpu_library()
    names = map(library.edgellm_kernel_set, itertools.count()) if library else ()
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def kernel_set(provider: Provider = "cpu") -> str | None:
    """The name of the kernels that run on this provider, if any."""
    if not kernel_library(provider):
        return None
    choice = _choice()
    return provider if provider in _GPU_LIBRARIES else kernel_sets()[0] if choice == "1" else choice


def _choice() -> str:
    choice = os.environ.get("EDGELLM_KERNELS") or "1"
    if choice not in {"0", "1", "portable"} and choice not in kernel_sets():
        choices = ", ".join(dict.fromkeys(["0", "1", *kernel_sets(), "portable"]))
        raise EdgellmError(
            f"EDGELLM_KERNELS is {choice!r}, which this installation cannot run on this CPU. "
            f"Set it to one of {choices}."
        )
    return choice


def _built(name: str) -> Path | None:
    # An editable install keeps built files in a second folder.
    paths = (Path(folder) / name for folder in sys.modules["edgellm"].__path__)
    return next(filter(Path.exists, paths), None)
