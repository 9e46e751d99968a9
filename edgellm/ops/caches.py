"""Rotary positions, and writing and reading a KV cache."""

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.cache_entries import from_entries, head_size, to_entries
from edgellm.ops.full import bucket_of
from edgellm.ops.schema import Cache, Indices, define


@define()
def rotary(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """In each head, rotates value i with value i + pairs. cos and sin are [tokens, pairs]."""
    pairs = cos.shape[1]
    cos, sin = cos[:, None], sin[:, None]
    heads = x.unflatten(1, (-1, head_size))
    a, b, rest = heads.split([pairs, pairs, head_size - 2 * pairs], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)


@define(
    fused={"cos": Tensor, "sin": Tensor, "k_norm": Tensor, "v_norm": Tensor, "epsilon": 0.0},
    offsets={"k": "key_offset", "v": "value_offset"},
    typed_by="keys",
)
def store_kv(
    k: Tensor, v: Tensor, keys: Cache, values: Cache, slots: Indices, positions: Indices
) -> tuple[Cache, Cache]:
    """Writes each token to the cache entry at position % capacity."""
    _, heads, capacity, _ = keys.shape
    keys, values = keys.clone(), values.clone()
    keys[slots, :, positions % capacity] = to_entries(k.unflatten(1, (heads, -1)), keys.dtype)
    values[slots, :, positions % capacity] = to_entries(v.unflatten(1, (heads, -1)), values.dtype)
    return keys, values


@define(
    flops=lambda call, context: 4 * call.q.shape[1] * min(context, call.window or context),
    derived={"heads": lambda call: call.q.shape[1] // head_size(call.keys)},
    # The bias inputs are listed for their place in the node, which is after the rotation's.
    fused=dict.fromkeys(["cos", "sin", "buckets", "query_bias", "q_norm"], Tensor)
    | {"epsilon": 0.0, "quantized": 0},
    offsets={"q": "query_offset"},
)
def attention(
    q: Tensor,
    keys: Cache,
    values: Cache,
    slots: Indices,
    positions: Indices,
    scale: float,
    window: int,
    buckets: Tensor | None = None,
    query_bias: Tensor | None = None,
) -> Tensor:
    """Each token attends to itself and the `window` - 1 before it, or to all if `window` is 0.

    It only reads the caches, so any layer may read another's, and for any of the step's tokens.
    `query_bias` is one row of relative position bias, as in `full_attention`.
    """
    capacity = keys.shape[2]
    y = torch.empty_like(q, memory_format=torch.contiguous_format)
    for slot in slots.unique():
        rows = slots == slot
        current = positions[rows, None]
        first = max(0, int(current.min()) - window + 1) if window else 0
        seen = torch.arange(first, int(current.max()) + 1, device=q.device)
        visible = (seen <= current) & (seen > current - window) if window else seen <= current
        k, v = (from_entries(cache[slot][:, seen % capacity]) for cache in (keys, values))
        queries = q[rows].unflatten(1, (-1, k.shape[2])).transpose(0, 1)
        if buckets is not None and query_bias is not None:
            bias = query_bias.view(len(queries), -1)[:, bucket_of(current - seen, buckets)]
            visible = bias.masked_fill(~visible, -torch.inf)
        attended = functional.scaled_dot_product_attention(
            queries[None], k[None], v[None], visible, scale=scale, enable_gqa=True
        )
        y[rows] = attended[0].transpose(0, 1).flatten(1)
    return y
