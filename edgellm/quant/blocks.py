"""Integer formats: each block of 32 inputs shares one float16 scale, and zero is the mid code."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.bundle.manifest import BITS, BLOCK

_TOP_BIT_PLACES = torch.arange(8, dtype=torch.uint8).view(4, 1, 2)


@dataclass(frozen=True)
class Blocks:
    codes: Tensor  # uint8 [rows, blocks, 32]
    scales: Tensor  # float16 [rows, blocks]
    bits: int

    def packed(self) -> Tensor:
        """[rows, blocks, bytes]. Two 4-bit codes share a byte, the first in its low half.

        Five bits add four bytes: bit 2g + h of byte j is the top bit of code 8g + 2j + h.
        """
        codes = self.codes
        if self.bits == 8:
            return codes
        nibbles = codes[..., 0::2] & 15 | codes[..., 1::2] << 4
        if self.bits == 4:
            return nibbles
        tops = (codes >> 4).unflatten(2, (4, 4, 2)) << _TOP_BIT_PLACES
        return torch.cat([nibbles, tops.sum((2, 4), dtype=torch.uint8)], dim=2)

    @classmethod
    def unpacked(cls, packed: Tensor, scales: Tensor) -> "Blocks":
        codes, bits = packed, packed.shape[2] * 8 // BLOCK
        if bits < 8:
            codes = torch.stack([packed[..., :16] & 15, packed[..., :16] >> 4], dim=3).flatten(2)
        if bits == 5:
            codes |= (packed[..., None, 16:, None] >> _TOP_BIT_PLACES & 1).flatten(2) << 4
        return cls(codes, scales, bits)

    def widened(self, bits: int) -> "Blocks":
        """The same values in more bits."""
        shift = 2 ** (bits - 1) - 2 ** (self.bits - 1)
        return Blocks(self.codes + shift, self.scales, bits) if shift else self

    def values(self, columns: int) -> Tensor:
        centred = self.codes.float() - 2 ** (self.bits - 1)
        return (centred * self.scales.float()[..., None]).flatten(1)[:, :columns]


def blocked(matrix: Tensor) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def rtn_scales(blocks: Tensor, bits: int) -> Tensor:
    # There is one more code below zero than above, so a signed scale gives it to the extreme.
    low, high = blocks.aminmax(dim=2)
    return torch.where(high > -low, high, low) / -(2 ** (bits - 1))


def round_to_nearest(weight: Tensor, bits: int) -> Blocks:
    blocks, zero = blocked(weight), 2 ** (bits - 1)
    scales = rtn_scales(blocks, bits).half()
    steps = torch.where(scales == 0, 1, scales.float())[..., None]
    codes = (blocks / steps).round_().add_(zero).clamp_(0, 2 * zero - 1)
    return Blocks(codes.to(torch.uint8), scales, bits)


def quantize_activations(x: Tensor, limit: int = 127) -> Tensor:
    """`x` as an integer product sees it."""
    blocks = blocked(x)
    steps = (blocks.abs().amax(2, keepdim=True) / limit).clamp(min=1e-30)
    return ((blocks / steps).round() * steps).flatten(1)[:, : x.shape[1]]


def as_multiplied(
    x: Tensor, weights: str, kernels: str | None = "portable", coarse: bool = False
) -> Tensor:
    """`x` as it meets weights of this format, in a set of kernels or in the function bodies."""
    if weights not in BITS:
        return x
    if kernels and weights == "int8" and not coarse:
        return quantize_activations(x, 32767)
    if kernels == "avx2" and weights == "int8":  # its byte products would overflow past this
        return quantize_activations(x, 64)
    return quantize_activations(x)
