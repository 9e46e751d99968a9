"""Attention for one sequence. `seen` holds its positions so far, the step's own included.

So the length is a shape, and no run waits to read a number back from the device.
"""

import torch
from torch import Tensor

from edgellm.ops.cache_entries import from_entries, to_entries
from edgellm.ops.full import bucket_of, by_head, relative_bias

_MASKED = -1e30  # the score of a key that a query may not see


def store_kv(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, seen: Tensor, wraps: bool
) -> tuple[Tensor, Tensor]:
    return _stored(k, keys, seen, wraps), _stored(v, values, seen, wraps)


def _stored(x: Tensor, cache: Tensor, seen: Tensor, wraps: bool) -> Tensor:
    end = seen.shape[0]
    new = to_entries(x.unflatten(1, (cache.shape[1], -1)), cache.dtype).transpose(0, 1)[None]
    start = end - x.shape[0]
    if not wraps:
        return cache.slice_scatter(new, 2, start, end)
    rows = _held(cache, seen) - start
    return torch.where(rows[:, None] >= 0, new.index_select(2, rows.clamp(min=0)), cache)


def _held(cache: Tensor, seen: Tensor) -> Tensor:
    """The position in each entry of a ring buffer, which is negative while the entry is empty."""
    capacity = cache.shape[2]
    last = seen.shape[0] - 1
    return last - (last + capacity - torch.arange(capacity, device=cache.device)).remainder(
        capacity
    )


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    seen: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    buckets: Tensor | None = None,
    query_bias: Tensor | None = None,
) -> Tensor:
    held = _held(keys, seen) if window else seen
    k, v = (from_entries(c[0] if window else c[0, :, : seen.shape[0]]) for c in (keys, values))
    distances = positions[:, None] - held
    visible = distances >= 0
    if window:
        visible = visible & (distances < window) & (held >= 0)
    bias = None
    if buckets is not None and query_bias is not None:
        bias = query_bias.view(q.shape[1] // k.shape[2], -1)[:, bucket_of(distances, buckets)]
    return _attend(q, k, v, visible, bias, scale)


def full_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    spans: Tensor,
    buckets: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    heads: int,
    scale: float,
) -> Tensor:
    rows, columns = (torch.arange(x.shape[0], device=x.device) for x in (q, k))
    visible = (columns >= starts[:, None]) & (columns < (starts + spans)[:, None])
    bias = None
    if buckets is not None and query_bias is not None:
        pairs = bucket_of(rows[:, None] - columns, buckets)
        bias = relative_bias(pairs, query_bias.expand(q.shape[0], -1), key_bias, heads)
    return _attend(q, by_head(k, heads), by_head(v, heads), visible, bias, scale)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """The queries that share a KV head are rows of one matmul."""
    heads, _, size = k.shape
    group = q.shape[1] // (heads * size)
    queries = (q * scale).unflatten(1, (heads, group, size)).transpose(0, 1).flatten(1, 2)
    scores = queries.bmm(k.transpose(1, 2)).unflatten(1, (-1, group))
    if bias is not None:
        scores = scores + bias.unflatten(0, (heads, group)).transpose(1, 2)
    weights = torch.where(visible[:, None], scores, _MASKED).softmax(3)
    return weights.flatten(1, 2).bmm(v).unflatten(1, (-1, group)).transpose(0, 1).flatten(1)
