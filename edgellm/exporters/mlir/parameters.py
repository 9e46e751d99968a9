"""The weights file as safetensors, which IREE and other compilers' runtimes read as it is."""

import json
import math
from dataclasses import dataclass

import numpy as np

from edgellm.bundle.formats import FORMATS
from edgellm.bundle.manifest import StoredTensor

_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "uint8": "U8"}


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


def parameters_of(name: str, stored: StoredTensor) -> list[Parameter]:
    """Its values, or its codes and their scales."""
    form = FORMATS[stored.format]
    if stored.scales_offset is None:
        return [Parameter(name, form.dtype, stored.shape, stored.offset)]
    codes, scales = form.shapes(stored.shape, stored.layout)
    dtype, shape = ("int32", codes[:-1]) if stored.layout == "tiles" else ("uint8", codes)
    return [
        Parameter(name, dtype, shape, stored.offset),
        Parameter(f"{name}.scales", form.dtype, scales, stored.scales_offset),
    ]


def safetensors_header(plan: dict[str, StoredTensor]) -> bytes:
    """All that comes before the first tensor. The format allows no gaps, so padding has names."""
    start = end = next(iter(plan.values())).offset
    entries = {}
    for tensor in (p for name, stored in plan.items() for p in parameters_of(name, stored)):
        gap = Parameter(f"padding.{end}", "uint8", (tensor.offset - end,), end)
        for part in [gap, tensor] if tensor.offset > end else [tensor]:
            end = part.offset + math.prod(part.shape) * np.dtype(part.dtype).itemsize
            entries[part.name] = {
                "dtype": _TYPES[part.dtype],
                "shape": part.shape,
                "data_offsets": (part.offset - start, end - start),
            }
    text = json.dumps(entries, separators=(",", ":")).encode()
    assert len(text) <= start - 8
    return (start - 8).to_bytes(8, "little") + text.ljust(start - 8)
