"""T5's relative position bias."""

import math

import torch
from torch import Tensor, nn

from edgellm.models.layers.weighted import parameter, register_computed


class RelativePositionBias(nn.Module):
    """Distances up to `reach` fall in `count` buckets: exactly when near, and then by log."""

    buckets: Tensor

    def __init__(self, heads: int, count: int, reach: int, *, bidirectional: bool) -> None:
        super().__init__()
        self.weight = parameter(count, heads)
        back = torch.arange(-reach, reach + 1, device="cpu")
        count, gap = (count // 2, back.abs()) if bidirectional else (count, back.clamp(min=0))
        exact = count // 2
        ratios = (gap / exact).clamp(min=1).log() / math.log(reach / exact)
        far = (exact + (ratios * (count - exact)).long()).clamp(max=count - 1)
        ahead = count * (back < 0) if bidirectional else 0
        register_computed(self, buckets=(torch.where(gap < exact, gap, far) + ahead).float())

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.buckets, self.weight.T.reshape(1, -1)
