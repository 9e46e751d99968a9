"""Which exporter this is. Saved work is reused only by the exporter that made it."""

import hashlib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
# These only use a bundle. Every other part of the package counts, so a new one cannot be missed.
_NOT_EXPORTING = {"cli", "server", "drift", "doctor", "__pycache__"}
_EXPORT_EXTRA = (
    "torch",
    "transformers",
    "safetensors",
    "onnx",
    "onnx_ir",
    "onnxscript",
    "huggingface_hub",
)
_LIBRARIES = (*_EXPORT_EXTRA[:-1], "numpy", "tokenizers", "sentencepiece")


def can_export() -> bool:
    return all(map(find_spec, _EXPORT_EXTRA))


def exporter_identity() -> str:
    """Changes with any edit to the exporter, and with its libraries' versions. Imports none."""
    digest = hashlib.sha256(repr([_version(name) for name in _LIBRARIES]).encode())
    for path in sorted(_PACKAGE.rglob("*")):
        name = path.relative_to(_PACKAGE)
        if _NOT_EXPORTING.isdisjoint(name.parts) and path.suffix != ".so" and path.is_file():
            digest.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
