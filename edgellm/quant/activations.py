"""How each kernel set quantizes the activations of a matmul."""

from dataclasses import dataclass

from torch import Tensor

from edgellm.bundle.formats import FORMATS, WeightFormat
from edgellm.bundle.manifest import Manifest
from edgellm.models.reference.streaming import ActivationHook
from edgellm.quant.blocks import quantize_activations


@dataclass(frozen=True)
class _Limits:
    """The largest integer that an activation becomes, by the weights that it meets."""

    below_8_bits: int = 127
    int8: int = 32767
    coarse_int8: int = 127  # in a bundle that allows byte activations


def _limits(kernels: str | None) -> _Limits | None:
    return {
        "avx2": _Limits(coarse_int8=64),  # its byte multiply-add would overflow past this
        None: _Limits(int8=127),  # the ONNX fallbacks
        "cuda": None,  # it multiplies floats
    }.get(kernels, _Limits())


def matmul_input(
    x: Tensor, format: WeightFormat, kernels: str | None = "portable", coarse: bool = False
) -> Tensor:
    """`x` as these kernels multiply it with tiled weights of this format."""
    limits = _limits(kernels)
    if not limits or not format.quantized:
        return x
    int8 = limits.coarse_int8 if coarse else limits.int8
    return quantize_activations(x, limits.below_8_bits if format.bits < 8 else int8)


def activation_hook(manifest: Manifest, kernels: str | None) -> ActivationHook | None:
    """Makes Torch treat activations as the bundle does. None if they all stay in float32."""
    quantizes = not manifest.compiled and _limits(kernels)
    tensors = manifest.tensors.items() if quantizes else ()
    tiled = {name: FORMATS[stored.format] for name, stored in tensors if stored.layout == "tiles"}
    in_fp16 = set(manifest.fp16_products)

    def hook(name: str, x: Tensor) -> Tensor:
        if name in tiled:
            return matmul_input(x, tiled[name], kernels, manifest.coarse_activations)
        return x.half().float() if name in in_fp16 else x

    return hook if tiled or in_fp16 else None
