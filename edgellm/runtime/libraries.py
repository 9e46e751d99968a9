"""Finding ONNX Runtime, and our kernels for it."""

import os
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

from edgellm.bundle.manifest import Provider
from edgellm.errors import EdgellmError, summary

_WHEELS = ("onnxruntime", "onnxruntime-gpu")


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
    choice = os.environ.get("EDGELLM_KERNELS") or "1"
    if choice not in {"0", "1", "portable"}:
        raise EdgellmError(f"EDGELLM_KERNELS is {choice!r}. Set it to 0, 1 or portable.")
    name = "libedgellm_cuda.so" if provider == "cuda" else "libedgellm_kernels.so"
    # An editable install keeps built files in a second folder.
    built = (Path(folder) / name for folder in sys.modules["edgellm"].__path__)
    return None if choice == "0" else next(filter(Path.exists, built), None)
