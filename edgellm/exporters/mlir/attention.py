"""Attention for one sequence. `seen` holds its positions so far, the step's own included.

So the length is a shape, and no run waits to read a number back from the device.
"""

import torch
from torch import Tensor

from edgellm.exporters.mlir.functions import Call
from edgellm.ops.cache_entries import from_entries, to_entries
from edgellm.ops.full import bucket_of, by_head, relative_bias

_MASKED = -1e30  # the score of a key that a query may not see


def store_kv(call: Call) -> tuple[Tensor, Tensor]:
    return _stored(call, call.k, call.keys), _stored(call, call.v, call.values)


def _stored(call: Call, x: Tensor, cache: Tensor) -> Tensor:
    end = call.seen.shape[0]
    new = to_entries(x.unflatten(1, (cache.shape[1], -1)), cache.dtype).transpose(0, 1)[None]
    start = end - x.shape[0]
    if not call.wraps:
        return cache.slice_scatter(new, 2, start, end)
    rows = _held(cache, call.seen) - start
    return torch.where(rows[:, None] >= 0, new.index_select(2, rows.clamp(min=0)), cache)


def _held(cache: Tensor, seen: Tensor) -> Tensor:
    """The position in each entry of a ring buffer, which is negative while the entry is empty."""
    capacity = cache.shape[2]
    last = seen.shape[0] - 1
    entries = torch.arange(capacity, device=cache.device)
    return last - (last + capacity - entries).remainder(capacity)


def attention(call: Call) -> Tensor:
    window = call.window
    held = _held(call.keys, call.seen) if window else call.seen
    k, v = (
        from_entries(cache[0] if window else cache[0, :, : call.seen.shape[0]])
        for cache in (call.keys, call.values)
    )
    distances = call.positions[:, None] - held
    visible = distances >= 0
    if window:
        visible = visible & (distances < window) & (held >= 0)
    bias = None
    if call.buckets is not None and call.query_bias is not None:
        heads = call.q.shape[1] // k.shape[2]
        bias = call.query_bias.view(heads, -1)[:, bucket_of(distances, call.buckets)]
    return _attend(call, k, v, visible, bias)


def full_attention(call: Call) -> Tensor:
    rows, columns = (torch.arange(x.shape[0], device=x.device) for x in (call.q, call.k))
    visible = (columns >= call.starts[:, None]) & (columns < (call.starts + call.spans)[:, None])
    bias = None
    if call.buckets is not None and call.query_bias is not None:
        pairs = bucket_of(rows[:, None] - columns, call.buckets)
        for_queries = call.query_bias.expand(call.q.shape[0], -1)
        bias = relative_bias(pairs, for_queries, call.key_bias, call.heads)
    return _attend(call, by_head(call.k, call.heads), by_head(call.v, call.heads), visible, bias)


def _attend(call: Call, k: Tensor, v: Tensor, visible: Tensor, bias: Tensor | None) -> Tensor:
    """The queries that share a KV head are rows of one matmul."""
    heads, _, size = k.shape
    group = call.q.shape[1] // (heads * size)
    queries = (call.q * call.scale).unflatten(1, (heads, group, size)).transpose(0, 1).flatten(1, 2)
    scores = queries.bmm(k.transpose(1, 2)).unflatten(1, (-1, group))
    if bias is not None:
        scores = scores + bias.unflatten(0, (heads, group)).transpose(1, 2)
    weights = torch.where(visible[:, None], scores, _MASKED).softmax(3)
    return weights.flatten(1, 2).bmm(v).unflatten(1, (-1, group)).transpose(0, 1).flatten(1)
