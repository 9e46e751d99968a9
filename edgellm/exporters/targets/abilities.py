"""The options that each target takes. This imports no Torch, so a wrong one is refused at once."""

from dataclasses import dataclass
from typing import Literal, get_args

from edgellm.bundle.manifest import Manifest, Provider
from edgellm.errors import EdgellmError, one_of

FolderFormat = Literal["onnx", "mlir", "optimum"]


@dataclass(frozen=True)
class Abilities:
    name: str
    any_kv_type: bool  # if not, the KV cache has the activations' type
    fp16_activations: bool = False
    dialects: bool = False


_IREE = Abilities("iree", any_kv_type=True, dialects=True)
_TARGETS: dict[tuple[FolderFormat, Provider], Abilities] = {
    ("onnx", "cpu"): Abilities("cpu", any_kv_type=True),
    ("onnx", "cuda"): Abilities("cuda", any_kv_type=False, fp16_activations=True),
    ("onnx", "webgpu"): Abilities("webgpu", any_kv_type=False, fp16_activations=True),
    ("optimum", "cpu"): Abilities("optimum", any_kv_type=False),
    **{("mlir", provider): _IREE for provider in get_args(Provider)},
}


def format_of(manifest: Manifest | None) -> FolderFormat:
    """That of a bundle, or the default for a model that is not one yet."""
    return "mlir" if manifest and manifest.compiled else "onnx"


def abilities_of(folder_format: FolderFormat, provider: Provider) -> Abilities:
    one_of("format", folder_format, get_args(FolderFormat))
    if (folder_format, provider) not in _TARGETS:
        raise EdgellmError(
            f"The format {folder_format} has fp32 activations and KV, on any device. Leave out "
            "--device."
        )
    return _TARGETS[folder_format, provider]
