"""How each kernel set quantizes the activations of a matmul."""

from torch import Tensor

from edgellm.bundle.formats import FORMATS, WeightFormat
from edgellm.bundle.manifest import Manifest
from edgellm.models.reference.streaming import ActivationHook
from edgellm.quant.blocks import quantize_activations

_FLOAT_KERNELS = {"cuda"}  # they multiply floats
# Kernels multiply INT8 weights with 16-bit activations, or with bytes in a bundle that allows it.
_COARSE_LIMITS = {"avx2": 64}  # its byte multiply-add would overflow past this


def matmul_input(
    x: Tensor, format: WeightFormat, kernels: str | None = "portable", coarse: bool = False
) -> Tensor:
    """`x` as these kernels multiply it with tiled weights of this format."""
    if kernels in _FLOAT_KERNELS or not format.quantized:
        return x
    if format.bits < 8 or not kernels:  # the ONNX fallbacks always take bytes
        return quantize_activations(x)
    return quantize_activations(x, _COARSE_LIMITS.get(kernels, 127) if coarse else 32767)


def activation_hook(manifest: Manifest, kernels: str | None) -> ActivationHook | None:
    """Makes Torch treat activations as the bundle does. None if they all stay in float32."""
    quantizes = not manifest.compiled and kernels not in _FLOAT_KERNELS
    tensors = manifest.tensors.items() if quantizes else ()
    tiled = {name: FORMATS[stored.format] for name, stored in tensors if stored.layout == "tiles"}
    in_fp16 = set(manifest.fp16_products)

    def hook(name: str, x: Tensor) -> Tensor:
        if name in tiled:
            return matmul_input(x, tiled[name], kernels, manifest.coarse_activations)
        return x.half().float() if name in in_fp16 else x

    return hook if tiled or in_fp16 else None
