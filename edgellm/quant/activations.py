"""Activations as a bundle's products see them."""

from torch import Tensor

from edgellm.bundle.manifest import Manifest
from edgellm.models.reference.streaming import ActivationHook
from edgellm.quant.blocks import as_multiplied


def activation_quantization(
    manifest: Manifest, provider: str, kernels: str | None
) -> ActivationHook | None:
    """None if there is none. Only our CPU kernels and their function bodies round to integers."""
    tiled = {name: t.format for name, t in manifest.tensors.items() if t.layout == "tiles"}
    tiled = {} if manifest.compiled or (provider == "cuda" and kernels) else tiled
    narrow = set(manifest.fp16_products)

    def rounded(name: str, x: Tensor) -> Tensor:
        if name in tiled:
            return as_multiplied(x, tiled[name], kernels, manifest.coarse_activations)
        return x.half().float() if name in narrow else x

    return rounded if tiled or narrow else None
