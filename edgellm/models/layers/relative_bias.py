"""T5's relative position bias."""

import math
from typing import Protocol

import torch
from torch import Tensor, nn

from edgellm.models.layers.weighted import parameter, register_computed


class BiasConfig(Protocol):
    num_heads: int
    relative_attention_num_buckets: int
    relative_attention_max_distance: int


class RelativePositionBias(nn.Module):
    buckets: Tensor

    def __init__(self, config: BiasConfig, *, bidirectional: bool) -> None:
        super().__init__()
        count = config.relative_attention_num_buckets
        reach = config.relative_attention_max_distance
        self.weight = parameter(count, config.num_heads)
        back = torch.arange(-reach, reach + 1, device="cpu")
        count, gap = (count // 2, back.abs()) if bidirectional else (count, back.clamp(min=0))
        exact = count // 2
        ratios = (gap / exact).clamp(min=1).log() / math.log(reach / exact)
        far = (exact + (ratios * (count - exact)).long()).clamp(max=count - 1)
        ahead = count * (back < 0) if bidirectional else 0
        register_computed(self, buckets=(torch.where(gap < exact, gap, far) + ahead).float())

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.buckets, self.weight.T.reshape(1, -1)
