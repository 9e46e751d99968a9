"""Attention for one sequence. `seen` holds its positions so far, the step's own included.

So the length is a shape, and no run waits to read a number back from the device.
"""

import torch
from torch import Tensor

from edgellm.ops.cache_entries import from_entries, to_entries
from edgellm.ops.full import bucket_of

_HIDDEN = -1e30  # the score of a key that a query may not see


def store_kv(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, seen: Tensor, ring: bool
) -> tuple[Tensor, Tensor]:
    return _stored(k, keys, seen, ring), _stored(v, values, seen, ring)


def _stored(x: Tensor, cache: Tensor, seen: Tensor, ring: bool) -> Tensor:
    heads, end = cache.shape[1], seen.shape[0]
    new = to_entries(x.unflatten(1, (heads, -1)), cache.dtype).transpose(0, 1)[None]
    start = end - x.shape[0]
    if not ring:
        return cache.slice_scatter(new, 2, start, end)
    rows = _held(cache, seen) - start
    return torch.where(rows[:, None] >= 0, new.index_select(2, rows.clamp(min=0)), cache)


def _held(ring: Tensor, seen: Tensor) -> Tensor:
    """The position in each cell, which is negative while the cell is empty."""
    cells, last = ring.shape[2], seen.shape[0] - 1
    return last - (last + cells - torch.arange(cells, device=ring.device)).remainder(cells)


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    seen: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    buckets: Tensor | None = None,
    query_gains: Tensor | None = None,
) -> Tensor:
    held = _held(keys, seen) if window else seen
    k, v = (from_entries(c[0] if window else c[0, :, : seen.shape[0]]) for c in (keys, values))
    distances = positions[:, None] - held
    visible = distances >= 0
    if window:
        visible = visible & (distances < window) & (held >= 0)
    gains = None
    if buckets is not None and query_gains is not None:
        gains = query_gains.view(q.shape[1] // k.shape[2], -1)[:, bucket_of(distances, buckets)]
    return _attend(q, k, v, visible, gains, scale)


def full_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    spans: Tensor,
    buckets: Tensor | None,
    query_gains: Tensor | None,
    key_gains: Tensor | None,
    heads: int,
    scale: float,
) -> Tensor:
    def by_head(x: Tensor) -> Tensor:
        return x.unflatten(1, (heads, -1)).transpose(0, 1)

    rows, columns = (torch.arange(x.shape[0], device=x.device) for x in (q, k))
    visible = (columns >= starts[:, None]) & (columns < (starts + spans)[:, None])
    gains = None
    if buckets is not None and query_gains is not None:
        own = bucket_of(rows[:, None] - columns, buckets).expand(heads, -1, -1)
        gains = by_head(query_gains.expand(q.shape[0], -1)).gather(2, own)
        if key_gains is not None:
            gains = gains + by_head(key_gains).gather(2, own.transpose(1, 2)).transpose(1, 2)
    return _attend(q, by_head(k), by_head(v), visible, gains, scale)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, gains: Tensor | None, scale: float
) -> Tensor:
    """The queries that share a KV head are rows of one product."""
    heads, _, size = k.shape
    group = q.shape[1] // (heads * size)
    queries = (q * scale).unflatten(1, (heads, group, size)).transpose(0, 1).flatten(1, 2)
    scores = queries.bmm(k.transpose(1, 2)).unflatten(1, (-1, group))
    if gains is not None:
        scores = scores + gains.unflatten(0, (heads, group)).transpose(1, 2)
    shares = torch.where(visible[:, None], scores, _HIDDEN).softmax(3)
    return shares.flatten(1, 2).bmm(v).unflatten(1, (-1, group)).transpose(0, 1).flatten(1)
