"""Finding the packages of the `mlir` and `iree` extras."""

from importlib import import_module
from types import ModuleType

from edgellm.errors import missing_extra

_PACKAGES = {
    "iree.runtime": ("iree-base-runtime", "iree"),
    "iree.compiler.tools.binaries": ("iree-base-compiler", "mlir"),
    "torch_mlir": ("torch-mlir", "mlir"),
}


def package(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(purpose, *_PACKAGES[module]) from error


def check_can_export() -> None:
    for module in reversed(_PACKAGES):
        package(module, "An export to MLIR")
