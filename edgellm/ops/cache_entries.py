"""How a cache holds one head of one token.

A float entry is the values themselves. An int8 entry is a code per value, then an exponent per
group of 32: the group's scale is 2 ** ((exponent - 56) / 8). A one-byte scale keeps the entry in
one tensor, which stock ONNX operators can write and read.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.bundle.formats import KV_GROUP_SIZE

STEPS_PER_OCTAVE = 8
EXPONENT_BIAS = 56  # the largest value is then about float16's
OVERFLOW = 127  # the exponent of a group that is too large or not finite, which reads as NaN


def head_size(entries: Any) -> int:
    """`entries` is a tensor or an ONNX value."""
    size = entries.shape[-1]
    return size - -(-size // (KV_GROUP_SIZE + 1)) if entries.dtype.itemsize == 1 else size


def to_entries(heads: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.int8:
        return heads.to(dtype)
    size = heads.shape[-1]
    groups = functional.pad(heads, (0, -size % KV_GROUP_SIZE)).unflatten(-1, (-1, KV_GROUP_SIZE))
    exponents = ((groups.abs().amax(-1) / 127).log2() * STEPS_PER_OCTAVE).ceil() + EXPONENT_BIAS
    exponents = exponents.nan_to_num(OVERFLOW).clamp(-128, OVERFLOW)
    codes = (groups / _scales(exponents)[..., None]).round().nan_to_num(0).clamp(-127, 127)
    return torch.cat([codes.flatten(-2)[..., :size], exponents], dim=-1).to(dtype)


def from_entries(entries: Tensor) -> Tensor:
    if entries.dtype != torch.int8:
        return entries.float()
    size = head_size(entries)
    scales = _scales(entries[..., size:].float()).repeat_interleave(KV_GROUP_SIZE, dim=-1)
    return entries[..., :size] * scales[..., :size]


def _scales(exponents: Tensor) -> Tensor:
    scales = torch.exp2((exponents - EXPONENT_BIAS) / STEPS_PER_OCTAVE)
    return scales.masked_fill(exponents == OVERFLOW, torch.nan)
