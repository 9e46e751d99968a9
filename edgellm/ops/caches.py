"""Rotary positions, and writing and reading a KV cache."""

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.cache_entries import from_entries, to_entries
from edgellm.ops.full import bucket_of
from edgellm.ops.registry import define


@define
def rotary(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """In each head, turns value i with value i + pairs, where cos and sin are [tokens, pairs]."""
    pairs, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    heads = x.unflatten(1, (-1, head_size))
    a, b, rest = heads.split([pairs, pairs, head_size - 2 * pairs], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)


@define
def store_kv(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The caches, [slots, heads, capacity, cell size], with each token in position % capacity."""
    _, heads, capacity, _ = keys.shape
    keys, values = keys.clone(), values.clone()
    keys[slots, :, positions % capacity] = to_entries(k.unflatten(1, (heads, -1)), keys.dtype)
    values[slots, :, positions % capacity] = to_entries(v.unflatten(1, (heads, -1)), values.dtype)
    return keys, values


@define
def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    buckets: Tensor | None = None,
    query_gains: Tensor | None = None,
) -> Tensor:
    """Each token attends to itself and the `window` - 1 before it, or to all if `window` is 0.

    It only reads the caches, so any layer may read another's, and for any of the step's tokens.
    Scores may gain by distance, as in `full_attention`, from one row of gains.
    """
    capacity = keys.shape[2]
    y = torch.empty_like(q, memory_format=torch.contiguous_format)
    for slot in slots.unique():
        rows = slots == slot
        own = positions[rows, None]
        first = max(0, int(own.min()) - window + 1) if window else 0
        seen = torch.arange(first, int(own.max()) + 1, device=q.device)
        visible = (seen <= own) & (seen > own - window) if window else seen <= own
        k, v = (from_entries(cache[slot][:, seen % capacity]) for cache in (keys, values))
        queries = q[rows].unflatten(1, (-1, k.shape[2])).transpose(0, 1)
        if buckets is not None and query_gains is not None:
            gains = query_gains.view(len(queries), -1)[:, bucket_of(own - seen, buckets)]
            visible = gains.masked_fill(~visible, -torch.inf)
        attended = functional.scaled_dot_product_attention(
            queries[None], k[None], v[None], visible, scale=scale, enable_gqa=True
        )
        y[rows] = attended[0].transpose(0, 1).flatten(1)
    return y


store_kv.register_fake(lambda k, v, keys, values, *_: (keys.clone(), values.clone()))
for _op in (rotary, attention):
    _op.register_fake(lambda x, *_: x.new_empty(x.shape))
