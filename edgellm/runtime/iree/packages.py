"""Finding the packages of the `mlir` and `iree` extras."""

from importlib import import_module
from types import ModuleType

from edgellm.errors import EdgellmError

_PACKAGES = {
    "iree.runtime": ("iree-base-runtime", "iree"),
    "iree.compiler.tools.binaries": ("iree-base-compiler", "mlir"),
    "torch_mlir": ("torch-mlir", "mlir"),
}


def package(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        name, extra = _PACKAGES[module]
        raise EdgellmError(
            f"{purpose} needs {name}, which comes with edgellm's `{extra}` extra. In edgellm's "
            f'source folder, run `pip install ".[{extra}]"`.'
        ) from error


def check_can_export() -> None:
    for module in reversed(_PACKAGES):
        package(module, "An export to MLIR")
