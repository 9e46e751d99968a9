"""Quantized weights in Torch, and round-to-nearest (RTN) quantization."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.bundle.formats import WeightFormat


@dataclass(frozen=True)
class Blocks:
    codes: Tensor  # uint8 [rows, groups, group_size]
    scales: Tensor  # [rows, groups]
    format: WeightFormat

    def packed(self) -> Tensor:
        return torch.from_numpy(self.format.pack(self.codes.numpy()))

    def widened(self, format: WeightFormat) -> "Blocks":
        """The same values, in a format with at least as many bits."""
        shift = format.zero_point - self.format.zero_point
        return Blocks(self.codes + shift, self.scales, format) if shift else self

    def values(self, columns: int) -> Tensor:
        weights = self.format.dequantize(self.codes.numpy(), self.scales.numpy(), columns)
        return torch.from_numpy(weights)


def blocked(matrix: Tensor, size: int = 32) -> Tensor:
    """[rows, groups, size], padded with zeros."""
    return functional.pad(matrix, (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))


def rtn_scales(groups: Tensor, format: WeightFormat) -> Tensor:
    # There is one more code below zero than above, so a signed scale gives it to the extreme.
    low, high = groups.aminmax(dim=2)
    return torch.where(high > -low, high, low) / -format.zero_point


def round_to_nearest(weight: Tensor, format: WeightFormat) -> Blocks:
    groups = blocked(weight, format.group_size)
    scales = rtn_scales(groups, format).to(getattr(torch, format.dtype))
    steps = torch.where(scales == 0, 1, scales.float())[..., None]
    codes = (groups / steps).round_().add_(format.zero_point).clamp_(0, 2**format.bits - 1)
    return Blocks(codes.to(torch.uint8), scales, format)


def quantize_activations(x: Tensor, limit: int = 127) -> Tensor:
    """`x` after symmetric quantization to integers up to `limit`, with a scale for each group."""
    groups = blocked(x)
    steps = (groups.abs().amax(2, keepdim=True) / limit).clamp(min=1e-30)
    return ((groups / steps).round() * steps).flatten(1)[:, : x.shape[1]]
