"""T5's learned bias by distance."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from edgellm.models.layers.weighted import parameter


class DistanceBias(nn.Module):
    buckets: Tensor

    def __init__(self, config: Any, *, both_ways: bool) -> None:
        super().__init__()
        count, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
        self.weight = parameter(count, config.num_heads)
        self.register_buffer("buckets", torch.empty(2 * reach + 1))
        back = torch.arange(-reach, reach + 1, device="cpu")
        count, gap = (count // 2, back.abs()) if both_ways else (count, back.clamp(min=0))
        exact = count // 2
        ratios = (gap / exact).clamp(min=1).log() / math.log(reach / exact)
        far = (exact + (ratios * (count - exact)).long()).clamp(max=count - 1)
        ahead = count * (back < 0) if both_ways else 0
        self.computed = {"buckets": (torch.where(gap < exact, gap, far) + ahead).float()}

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.buckets, self.weight.T.reshape(1, -1)
