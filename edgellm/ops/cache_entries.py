"""How a cache holds one head of one token.

A float cell is the values themselves. An int8 cell is a code per value, then an exponent per
block of 32: the block's step is 2 ** ((exponent - 56) / 8). A step in one byte keeps the cell in
one tensor, which stock ONNX operators can write and read.
"""

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.bundle.manifest import BLOCK

STEPS_PER_OCTAVE = 8
EXPONENT_BIAS = 56  # the largest value is then about float16's
OVERFLOW = 127  # the exponent of a block that is too large or not finite, which reads as NaN


def head_size(cell_size: int, is_int8: bool) -> int:
    return cell_size - -(-cell_size // (BLOCK + 1)) if is_int8 else cell_size


def to_entries(heads: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.int8:
        return heads.to(dtype)
    size = heads.shape[-1]
    blocks = functional.pad(heads, (0, -size % BLOCK)).unflatten(-1, (-1, BLOCK))
    exponents = ((blocks.abs().amax(-1) / 127).log2() * STEPS_PER_OCTAVE).ceil() + EXPONENT_BIAS
    exponents = exponents.nan_to_num(OVERFLOW).clamp(-128, OVERFLOW)
    codes = (blocks / _steps(exponents)[..., None]).round().nan_to_num(0).clamp(-127, 127)
    return torch.cat([codes.flatten(-2)[..., :size], exponents], dim=-1).to(dtype)


def from_entries(cells: Tensor) -> Tensor:
    if cells.dtype != torch.int8:
        return cells.float()
    size = head_size(cells.shape[-1], is_int8=True)
    steps = _steps(cells[..., size:].float()).repeat_interleave(BLOCK, dim=-1)
    return cells[..., :size] * steps[..., :size]


def _steps(exponents: Tensor) -> Tensor:
    steps = torch.exp2((exponents - EXPONENT_BIAS) / STEPS_PER_OCTAVE)
    return steps.masked_fill(exponents == OVERFLOW, torch.nan)
