"""Opening a graph in ONNX Runtime, with our kernels where they are installed."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from edgellm.errors import EdgellmError

_LIBRARY = "libedgellm_kernels.so"


def onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise EdgellmError(
            "ONNX Runtime is not installed. Run `pip install onnxruntime`, or install edgellm "
            "with its `cpu` or `cuda` extra."
        ) from error
    return onnxruntime


def kernel_library() -> Path | None:
    """The native kernels, unless they were not built or EDGELLM_KERNELS=0."""
    choice = os.environ.get("EDGELLM_KERNELS") or "1"
    if choice not in {"0", "1", "portable"}:
        raise EdgellmError(f"EDGELLM_KERNELS is {choice!r}. Set it to 0, 1 or portable.")
    # An editable install keeps built files in a second folder.
    built = (Path(folder) / _LIBRARY for folder in sys.modules["edgellm"].__path__)
    return None if choice == "0" else next(filter(Path.exists, built), None)


def session_options(ops: Iterable[str], library: Path | None, threads: int) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures reach us as exceptions
    if library:
        options.add_session_config_entry("edgellm.ops", ",".join(ops))
        options.register_custom_ops_library(str(library))
    return options
