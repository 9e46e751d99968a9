"""A session's options, and binding its inputs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edgellm.runtime.backends.libraries import onnxruntime
from edgellm.runtime.cache.state import Buffer, Inputs

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def session_options(ops: Iterable[str], library: Path | None, threads: int) -> Any:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures reach us as exceptions
    if library:
        options.add_session_config_entry("edgellm.ops", ",".join(ops))
        options.add_session_config_entry("edgellm.threads", str(threads))
        options.register_custom_ops_library(str(library))
    return options


def bind_state(session: Any, tensors: dict[str, Buffer]) -> Any:
    """A new binding, in which the graph changes these tensors in place."""
    binding = session.io_binding()
    for name, value in tensors.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"{name}.next", value)
    return binding


def bind_inputs(binding: Any, arrays: Inputs, buffers: dict[str, Buffer]) -> None:
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    for name, buffer in buffers.items():
        binding.bind_ortvalue_input(name, buffer)
