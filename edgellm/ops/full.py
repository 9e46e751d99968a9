"""Attention with no cache: an encoder's over its own text, and a decoder's over its source."""

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.schema import Indices, define


def bucket_of(distances: Tensor, buckets: Tensor) -> Tensor:
    """`buckets` has an entry for each distance from -reach to reach, the last for all beyond."""
    reach = len(buckets) // 2
    return buckets.long()[distances.clamp(-reach, reach) + reach]


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(1, (heads, -1)).transpose(0, 1)


def relative_bias(buckets: Tensor, queries: Tensor, keys: Tensor | None, heads: int) -> Tensor:
    """[heads, queries, keys], from the bucket of each pair and the two bias tables."""
    buckets = buckets.expand(heads, -1, -1)
    bias = by_head(queries, heads).gather(2, buckets)
    return bias if keys is None else bias + by_head(keys, heads).gather(2, buckets.mT).mT


@define(
    flops=lambda call, context: 4 * call.q.shape[1] * context,
    derived={"head_size": lambda call: call.q.shape[1] // call.heads},
    offsets={"q": "query_offset", "k": "key_offset", "v": "value_offset"},
)
def full_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Indices,
    spans: Indices,
    buckets: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    heads: int,
    scale: float,
) -> Tensor:
    """Each token attends to `spans` rows of k and v, from row `starts`.

    With `buckets`, this is self-attention, and a score is biased by the bucket of its query's row
    minus its key's. Each bias is [tokens, heads * buckets]; the queries' may be one shared row.
    """
    y = q.new_empty(q.shape)
    for start, span in torch.stack([starts, spans], dim=1).unique(dim=0).tolist():
        rows = torch.where((starts == start) & (spans == span))[0]
        seen = slice(start, start + span)
        bias = None
        if buckets is not None and query_bias is not None:
            distances = rows[:, None] - torch.arange(start, start + span, device=q.device)
            for_queries = query_bias.expand(len(q), -1)[rows]
            for_keys = None if key_bias is None else key_bias[seen]
            bias = relative_bias(bucket_of(distances, buckets), for_queries, for_keys, heads)
        queries, keys, values = (by_head(x, heads)[None] for x in (q[rows], k[seen], v[seen]))
        attended = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        y[rows] = attended[0].transpose(0, 1).flatten(1)
    return y


@define(
    flops=lambda call, context: 4 * call.q.shape[1] * min(context, call.key_projection.shape[1])
)
def projected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_projection: Tensor,
    value_projection: Tensor,
    starts: Indices,
    head_size: int,
) -> Tensor:
    """Each text attends to n weighted sums of its keys and values. Projections are [tokens, n]."""
    y = q.new_empty(q.shape)
    for start in starts.unique():
        rows = starts == start
        operands = (q[rows], key_projection[rows].T @ k[rows], value_projection[rows].T @ v[rows])
        queries, keys, values = (x.unflatten(1, (-1, head_size)).transpose(0, 1) for x in operands)
        weights = (queries @ keys.mT * head_size**-0.5).softmax(2)
        y[rows] = (weights @ values).transpose(0, 1).flatten(1)
    return y
