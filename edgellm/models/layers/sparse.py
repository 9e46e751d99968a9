"""Caches of one tensor, and attention to runs of cache entries or of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.state import KvDtype, KvState
from edgellm.models.step import Step

Run = tuple[Tensor, Tensor]  # each token's first cache entry, and how many it reads from there


class Attended(NamedTuple):
    y: Tensor
    log_sum_exp: Tensor  # [tokens, heads], with which partial results can be merged


class CacheTensor(nn.Module):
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
        cache = ops.store(x, step.state[self.name], step.slots, step.positions, self.stride)
        step.state[self.name] = cache
        return cache


def sliding(positions: Tensor, window: int) -> Run:
    """A sliding window: each token, and the `window` - 1 before it."""
    first = (positions - (window - 1)).clamp(min=0)
    return first, positions + 1 - first


def attend(
    q: Tensor,
    cache: tuple[Tensor, Tensor, Tensor],
    runs: Sequence[Run],
    scale: float,
    reach: int,
    attention_bias: Tensor | None = None,
) -> Attended:
    """`cache` is the keys, the values and the slots. All heads read the same runs."""
    starts, lengths = (torch.stack(part, dim=1)[:, None] for part in zip(*runs, strict=True))
    return Attended(*ops.sparse_attention(q, *cache, starts, lengths, attention_bias, scale, reach))


def attend_rows(qkv: Sequence[Tensor], heads: int, runs: Sequence[Run], reach: int) -> Tensor:
    """An encoder's attention, to runs of the step's rows."""
    q, k, v = qkv
    keys, values = (x.unflatten(1, (heads, -1)).transpose(0, 1)[None] for x in (k, v))
    slots = torch.zeros_like(runs[0][0])
    return attend(q, (keys, values, slots), runs, (q.shape[1] // heads) ** -0.5, reach).y


def merge_attention(parts: Sequence[Attended], sink: Tensor | None = None) -> Tensor:
    """One softmax over all parts. `sink` is the score of a further key, whose value is zero."""
    scores = [part.log_sum_exp for part in parts]
    scores += [] if sink is None else [sink.expand_as(scores[0])]
    weights = torch.stack(scores, dim=2).softmax(2)
    by_head = (part.y.unflatten(1, (weights.shape[1], -1)) for part in parts)
    weighted = (y * weights[:, :, i, None] for i, y in enumerate(by_head))
    return sum(weighted, next(weighted)).flatten(1)
