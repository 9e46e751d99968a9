"""Sums over the tokens that were fed together, for models whose results depend on that."""

import torch
from torch import Tensor

from edgellm.models.step import Step


def rows_of(step: Step) -> Tensor:
    return torch.arange(step.positions.shape[0], device=step.positions.device)


def feed_numbers(*marks: Tensor) -> Tensor:
    """For each token, how many feeds come before its own. A feed ends where any mark changes."""
    own = torch.stack(marks, dim=1)
    earlier = own.index_select(0, (torch.arange(own.shape[0], device=own.device) - 1).clamp(min=0))
    return (own - earlier).abs().sum(1).clamp(max=1).cumsum(0)


def feed_sums(x: Tensor, feeds: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, the sum of `x` over all earlier feeds, and over its own."""
    sums = torch.zeros_like(x).scatter_add(0, feeds[:, None].expand_as(x), x)
    return (sums.cumsum(0) - sums).index_select(0, feeds), sums.index_select(0, feeds)
