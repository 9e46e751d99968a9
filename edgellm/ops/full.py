"""Attention with no cache: an encoder's over its own text, and a decoder's over its source."""

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.registry import define


def bucket_of(distances: Tensor, buckets: Tensor) -> Tensor:
    """`buckets` has an entry for each distance from -reach to reach, the last for all beyond."""
    reach = len(buckets) // 2
    return buckets.long()[distances.clamp(-reach, reach) + reach]


@define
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
    """Each token attends to `spans` rows of k and v, from row `starts`.

    With `buckets`, the keys are the tokens themselves, and a score gains by the bucket of its
    query's row less its key's. Gains are [tokens, heads * buckets]; the queries' may be one row.
    """
    y = q.new_empty(q.shape)
    for start, span in torch.stack([starts, spans], dim=1).unique(dim=0).tolist():
        rows, seen = torch.where((starts == start) & (spans == span))[0], slice(start, start + span)

        def by_head(x: Tensor) -> Tensor:
            return x.unflatten(1, (heads, -1)).transpose(0, 1)

        gains = None
        if buckets is not None and query_gains is not None:
            distances = rows[:, None] - torch.arange(start, start + span, device=q.device)
            own = bucket_of(distances, buckets).expand(heads, -1, -1)
            gains = by_head(query_gains.expand(len(q), -1)[rows]).gather(2, own)
            if key_gains is not None:
                gains = gains + by_head(key_gains[seen]).gather(2, own.mT).mT
        queries, keys, values = (by_head(x)[None] for x in (q[rows], k[seen], v[seen]))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, gains, scale=scale
        )
        y[rows] = attended[0].transpose(0, 1).flatten(1)
    return y


@define
def projected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_shares: Tensor,
    value_shares: Tensor,
    starts: Tensor,
    head_size: int,
) -> Tensor:
    """Each text attends to n sums of its own keys and values. The shares are [tokens, n]."""
    y = q.new_empty(q.shape)
    for start in starts.unique():
        rows = starts == start
        operands = (q[rows], key_shares[rows].T @ k[rows], value_shares[rows].T @ v[rows])
        queries, keys, values = (x.unflatten(1, (-1, head_size)).transpose(0, 1) for x in operands)
        shares = (queries @ keys.mT * head_size**-0.5).softmax(2)
        y[rows] = (shares @ values).transpose(0, 1).flatten(1)
    return y


for _op in (full_attention, projected_attention):
    _op.register_fake(lambda q, *_: q.new_empty(q.shape))
