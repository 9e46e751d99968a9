"""Integer formats: each block of 32 inputs shares one float16 scale, and zero is the mid code."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.bundle.manifest import BLOCK


@dataclass(frozen=True)
class Blocks:
    codes: Tensor  # uint8 [rows, blocks, 32]
    scales: Tensor  # float16 [rows, blocks]
    bits: int

    def packed(self) -> Tensor:
        """[rows, blocks, bytes]. Two 4-bit codes share a byte, the first in its low half."""
        codes = self.codes
        return codes[..., 0::2] | codes[..., 1::2] << 4 if self.bits == 4 else codes

    def values(self, columns: int) -> Tensor:
        centred = self.codes.float() - 2 ** (self.bits - 1)
        return (centred * self.scales.float()[..., None]).flatten(1)[:, :columns]


def _blocked(matrix: Tensor) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def round_to_nearest(weight: Tensor, bits: int) -> Blocks:
    blocks, zero = _blocked(weight), 2 ** (bits - 1)
    # There is one more code below zero than above, so a signed scale gives it to the extreme.
    low, high = blocks.aminmax(dim=2)
    scales = (torch.where(high > -low, high, low) / -zero).half()
    steps = torch.where(scales == 0, 1, scales.float())[..., None]
    codes = (blocks / steps).round_().add_(zero).clamp_(0, 2 * zero - 1)
    return Blocks(codes.to(torch.uint8), scales, bits)


def round_activations(x: Tensor, bits: int = 8) -> Tensor:
    """`x` as an integer product sees it."""
    blocks = _blocked(x)
    steps = (blocks.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)).clamp(min=1e-30)
    return ((blocks / steps).round() * steps).flatten(1)[:, : x.shape[1]]
