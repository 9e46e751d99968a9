"""Caches of one tensor, and attention to runs of cells or of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.state import KvDtype, KvState
from edgellm.models.step import Step

Run = tuple[Tensor, Tensor]  # each token's first cell, and how many it takes from there


class Attended(NamedTuple):
    y: Tensor
    totals: Tensor  # [tokens, heads]: the log of each softmax's total


class Cells(nn.Module):
    """Declares one tensor of a cache. An `exact` one is float32 in every bundle."""

    def __init__(
        self,
        name: str,
        heads: int,
        size: int,
        *,
        window: int | None = None,
        stride: int = 1,
        exact: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.heads, self.size = name, heads, size
        self.window, self.stride, self.exact = window, stride, exact

    def specs(self, dtype: KvDtype) -> list[KvState]:
        dtype = "float32" if self.exact else dtype
        return [KvState(self.name, dtype, self.heads, self.size, self.window, self.stride)]

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """Writes `x`, and gives the cache."""
        state, name = step.state, self.name
        state[name] = ops.store(x, state[name], step.slots, step.positions, self.stride)
        return state[name]


def latest(positions: Tensor, window: int) -> Run:
    """Each token, and the `window` - 1 before it."""
    first = (positions - (window - 1)).clamp(min=0)
    return first, positions + 1 - first


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    runs: Sequence[Run],
    scale: float,
    reach: int,
    gains: Tensor | None = None,
) -> Attended:
    """All heads read the same runs."""
    firsts, counts = (torch.stack(part, dim=1)[:, None] for part in zip(*runs, strict=True))
    return Attended(
        *ops.sparse_attention(q, keys, values, slots, firsts, counts, gains, scale, reach)
    )


def attend_rows(qkv: Sequence[Tensor], heads: int, runs: Sequence[Run], reach: int) -> Tensor:
    """An encoder's attention, to runs of the step's own rows."""
    q, k, v = qkv
    keys, values = (x.unflatten(1, (heads, -1)).transpose(0, 1)[None] for x in (k, v))
    scale, slots = (q.shape[1] // heads) ** -0.5, torch.zeros_like(runs[0][0])
    return attend(q, keys, values, slots, runs, scale, reach).y


def joined(parts: Sequence[Attended], idle: Tensor | None = None) -> Tensor:
    """One softmax over all parts. `idle` is the log of a further weight, whose value is zero."""
    totals = [part.totals for part in parts]
    totals += [] if idle is None else [idle.expand_as(totals[0])]
    shares = torch.stack(totals, dim=2).softmax(2)
    heads = (
        p.y.unflatten(1, (shares.shape[1], -1)) * shares[:, :, i, None] for i, p in enumerate(parts)
    )
    return sum(heads, next(heads)).flatten(1)
