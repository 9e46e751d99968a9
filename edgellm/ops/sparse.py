"""Attention to some of a cache's cells, and the ops that write and choose those cells."""

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.cache_entries import from_entries, to_entries
from edgellm.ops.registry import define

NO_WEIGHT = -1e30  # the log of a softmax's total, where a token attends to nothing
_VALUES_AT_ONCE = 1 << 23


@define
def store(x: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, stride: int) -> Tensor:
    """`store_kv` for one tensor. Only the last of every `stride` tokens is written."""
    _, heads, capacity, _ = cache.shape
    cache, last = cache.clone(), (positions + 1) % stride == 0
    cells = to_entries(x[last].unflatten(1, (heads, x.shape[1] // heads)), cache.dtype)
    cache[slots[last], :, positions[last] // stride % capacity] = cells
    return cache


@define
def sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    firsts: Tensor,
    counts: Tensor,
    gains: Tensor | None,
    scale: float,
    reach: int,
) -> tuple[Tensor, Tensor]:
    """Each token attends to runs of `counts` cells from `firsts`, both [tokens, sets, runs].

    The KV heads are shared out evenly among the sets, and a cell that is listed twice counts twice.
    `gains` is [tokens, heads * n], for the scores of a token's first n cells in their order. It
    also gives the log of each softmax's total, [tokens, heads], with which results can be joined.
    `reach` only tells `inspect` how many cells a token usually reads, or is 0 for all.
    """
    _, kv_heads, capacity, _ = keys.shape
    size, sets = from_entries(keys[0, 0, :1]).shape[1], firsts.shape[1]
    y, totals = q.new_zeros(q.shape), q.new_full((len(q), q.shape[1] // size), NO_WEIGHT)
    ends, head = counts.cumsum(2), torch.arange(kv_heads, device=q.device)[:, None]
    listed = ends[:, :, -1].amax(1)
    waiting = listed.argsort(descending=True)[: int(listed.count_nonzero())]
    while len(waiting):
        most = int(listed[waiting[0]])
        rows = waiting[: max(1, _VALUES_AT_ONCE // (most * max(kv_heads * size, totals.shape[1])))]
        waiting, order = waiting[len(rows) :], torch.arange(most, device=q.device)
        order = order.expand(len(rows), sets, -1).contiguous()
        run = torch.searchsorted(ends[rows], order, right=True).clamp(max=ends.shape[2] - 1)
        cells = (firsts + counts - ends)[rows].gather(2, run) + order
        real = order < ends[rows, :, -1:]
        cells, real = (t.repeat_interleave(kv_heads // sets, 1) for t in (cells * real, real))
        k, v = (
            from_entries(c[slots[rows, None, None], head, cells % capacity]) for c in (keys, values)
        )
        scores = q[rows].view(len(rows), kv_heads, -1, size) @ k.mT * scale
        if gains is not None:
            scores = scores + gains[rows].view(*scores.shape[:3], -1)[..., :most]
        scores = scores.masked_fill(~real[:, :, None], NO_WEIGHT)
        y[rows] = ((scores.softmax(3) * real[:, :, None]) @ v).flatten(1)
        totals[rows] = scores.logsumexp(3).flatten(1)
    return y, totals


@define
def top_cells(
    q: Tensor, weights: Tensor, keys: Tensor, slots: Tensor, counts: Tensor, top: int
) -> Tensor:
    """The `top` best of each token's first `counts` cells, then -1 for any that are lacking.

    `keys` has one head. A cell's score is the sum of weights * relu(q . key) over the query heads.
    """
    best = slots.new_full((len(q), top), -1)
    for slot in slots.unique():
        own = torch.where(slots == slot)[0]
        k = from_entries(keys[slot, 0, : int(counts[own].max())])
        for rows in own.split(max(1, _VALUES_AT_ONCE // max(len(k) * weights.shape[1], 1))):
            scores = (q[rows].unflatten(1, (weights.shape[1], -1)) @ k.T).relu()
            scores = (scores * weights[rows, :, None]).sum(1)
            unwritten = torch.arange(len(k), device=q.device) >= counts[rows, None]
            found = scores.masked_fill(unwritten, -torch.inf).topk(min(top, len(k))).indices
            best[rows, : found.shape[1]] = found.masked_fill(found >= counts[rows, None], -1)
    return best


@define
def bucket_mates(
    buckets: Tensor,
    slots: Tensor,
    positions: Tensor,
    lengths: Tensor,
    rounds: int,
    chunk: int,
    before: int,
    multiple: int,
    least: int,
) -> Tensor:
    """The positions in each token's chunk and the `before` ahead of it, once sorted by bucket.

    `buckets` is a cache with one head, and a value for each head and round. The result is [tokens,
    heads, rounds * (before + 1) * chunk]. A first feed of more than `least` tokens is padded to a
    `multiple`, and its rounds run on into each other. A step holds the whole of each feed.
    """
    heads, width = buckets.shape[3] // rounds, (before + 1) * chunk
    mates = slots.new_empty(len(slots), heads, rounds * width)
    offsets = torch.arange(width, device=slots.device)
    for slot, length in torch.stack([slots, lengths], dim=1).unique(dim=0).tolist():
        rows = torch.where((slots == slot) & (lengths == length))[0]
        is_first = bool(positions[rows[0]] == 0)
        padded = length + (-length % multiple if is_first and length > least else 0)
        own = buckets[slot, 0, :length].T.unflatten(0, (heads, rounds))
        order = functional.pad(own, (0, padded - length), value=torch.inf).argsort(stable=True)
        places = (order.argsort()[:, :, positions[rows], None] // chunk - before) * chunk + offsets
        starts = torch.arange(rounds, device=slots.device)[:, None, None] * padded
        places = (starts + places) % (rounds * padded) if is_first else starts + places % padded
        found = order.flatten(1).gather(1, places.flatten(1)).view_as(places)
        found = found if padded > chunk else offsets.expand_as(places)
        mates[rows] = found.permute(2, 0, 1, 3).flatten(2)
    return mates


def _attention_shapes(q: Tensor, keys: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    size = from_entries(keys[0, 0, :1]).shape[1]
    return q.new_empty(q.shape), q.new_empty(q.shape[0], q.shape[1] // size)


def _mates_shape(buckets: Tensor, slots: Tensor, *rest: Tensor) -> Tensor:
    rounds, chunk, before = map(int, rest[2:5])
    return slots.new_empty(
        slots.shape[0], buckets.shape[3] // rounds, rounds * (before + 1) * chunk
    )


store.register_fake(lambda x, cache, *_: cache.clone())
sparse_attention.register_fake(_attention_shapes)
top_cells.register_fake(lambda q, w, keys, slots, counts, top: slots.new_empty(q.shape[0], top))
bucket_mates.register_fake(_mates_shape)
