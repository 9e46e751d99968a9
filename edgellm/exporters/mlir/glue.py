"""Torch's built-in ops, where torch-mlir or IREE would not do them well."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_NEARLY_A_TURN = 6.28125  # it has so few bits that its multiples are exact


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A router's `topk`, which torch-mlir would lower to a dialect of its own."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    score, others = scores[:, :, None], scores[:, None]
    ranks = ((others > score) | ((others == score) & (columns < columns[:, None]))).int().sum(2)
    one_hot = ranks[:, None] == torch.arange(count, device=scores.device)[:, None]
    # Every NaN ranks first, so a sum of their columns could point past the last expert.
    expert_ids = torch.where(one_hot, columns.int(), 0).amax(2).long()
    return torch.where(one_hot, others, 0.0).sum(2), expert_ids


def running_sum(x: Tensor, axis: int) -> Tensor:
    """`cumsum` over tokens. Like `scatter_add`, it would be lowered to torch-mlir's dialect."""
    assert axis == 0
    rows = torch.arange(x.shape[0], device=x.device)
    earlier = rows[:, None] >= rows
    return torch.where(earlier if x.ndim == 1 else earlier[:, :, None], x[None], 0).sum(1)


def scattered_sum(base: Tensor, axis: int, indices: Tensor, x: Tensor) -> Tensor:
    assert axis == 0
    rows = torch.arange(base.shape[0], device=x.device)
    return base + torch.where(rows[:, None, None] == indices, x[None], 0).sum(1)


def _within_a_turn(angles: Tensor) -> Tensor:
    """IREE's sine and cosine lose digits as an angle grows, and RoPE's grow with the position."""
    turns = (angles * (1 / math.tau)).floor()
    return angles - turns * _NEARLY_A_TURN - turns * (math.tau - _NEARLY_A_TURN)


def sine(angles: Tensor) -> Tensor:
    return _within_a_turn(angles).sin()


def cosine(angles: Tensor) -> Tensor:
    return _within_a_turn(angles).cos()


def view_as(x: Tensor, other: Tensor) -> Tensor:
    return x.view(other.shape)


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    """torch-mlir rounds the constant of the tanh form to four digits."""
    if approximate == "none":
        return NotImplemented
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()


# The first are written out anywhere. The others become functions, where a family calls them.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.gelu.default: _gelu,
    torch.ops.aten.mT.default: lambda x: x.transpose(-2, -1),
}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.topk.default: top,
    torch.ops.aten.cumsum.default: running_sum,
    torch.ops.aten.scatter_add.default: scattered_sum,
    torch.ops.aten.sin.default: sine,
    torch.ops.aten.cos.default: cosine,
    torch.ops.aten.view_as.default: view_as,
}
