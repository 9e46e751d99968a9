"""Attention to some of a cache's entries, and the ops that write and choose those entries."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.cache_entries import from_entries, head_size, to_entries
from edgellm.ops.schema import Cache, Indices, define

NO_WEIGHT = -1e30  # the log-sum-exp of a token that attends to nothing
_VALUES_AT_ONCE = 1 << 23


@define()
def store(x: Tensor, cache: Cache, slots: Indices, positions: Indices, stride: int) -> Cache:
    """`store_kv` for one tensor. Only the last of every `stride` tokens is written."""
    _, heads, capacity, _ = cache.shape
    cache = cache.clone()
    last = (positions + 1) % stride == 0
    entries = to_entries(x[last].unflatten(1, (heads, x.shape[1] // heads)), cache.dtype)
    cache[slots[last], :, positions[last] // stride % capacity] = entries
    return cache


@define(
    shapes=lambda call: [call.q.shape, (call.q.shape[0], call.q.shape[1] // head_size(call.keys))],
    flops=lambda call, context: (
        0 if call.reach == 1 else 4 * call.q.shape[1] * min(context, call.reach or context)
    ),
    hints=("reach",),
    recompute=True,
)
def sparse_attention(
    q: Tensor,
    keys: Cache,
    values: Cache,
    slots: Indices,
    run_starts: Indices,
    run_lengths: Indices,
    attention_bias: Tensor | None,
    scale: float,
    reach: int,
) -> tuple[Tensor, Tensor]:
    """Each token attends to runs of cache entries. Starts and lengths are [tokens, sets, runs].

    The KV heads are divided evenly among the sets, and an entry that is listed twice counts twice.
    `attention_bias` is [tokens, heads * n], for a token's first n entries in their order. It also
    returns the log-sum-exp, [tokens, heads], so that partial results can be merged. `reach` tells
    `inspect` how many entries a token usually reads: 0 for all, and 1 for a pool or a rare use.
    """
    _, kv_heads, capacity, _ = keys.shape
    size = head_size(keys)
    heads = q.shape[1] // size
    sets = run_starts.shape[1]
    y, log_sums = q.new_zeros(q.shape), q.new_full((len(q), heads), NO_WEIGHT)
    ends = run_lengths.cumsum(2)
    head = torch.arange(kv_heads, device=q.device)[:, None]
    listed = ends[:, :, -1].amax(1)
    waiting = listed.argsort(descending=True)[: int(listed.count_nonzero())]
    while len(waiting):
        most = int(listed[waiting[0]])
        rows = waiting[: max(1, _VALUES_AT_ONCE // (most * max(kv_heads * size, heads)))]
        waiting = waiting[len(rows) :]
        order = torch.arange(most, device=q.device).expand(len(rows), sets, -1).contiguous()
        run = torch.searchsorted(ends[rows], order, right=True).clamp(max=ends.shape[2] - 1)
        entries = (run_starts + run_lengths - ends)[rows].gather(2, run) + order
        real = order < ends[rows, :, -1:]
        entries, real = (t.repeat_interleave(kv_heads // sets, 1) for t in (entries * real, real))
        entries = entries % capacity
        k, v = (from_entries(c[slots[rows, None, None], head, entries]) for c in (keys, values))
        scores = q[rows].view(len(rows), kv_heads, -1, size) @ k.mT * scale
        if attention_bias is not None:
            scores = scores + attention_bias[rows].view(*scores.shape[:3], -1)[..., :most]
        scores = scores.masked_fill(~real[:, :, None], NO_WEIGHT)
        y[rows] = ((scores.softmax(3) * real[:, :, None]) @ v).flatten(1)
        log_sums[rows] = scores.logsumexp(3).flatten(1)
    return y, log_sums


@define(shapes=lambda call: [(call.q.shape[0], call.top)])
def top_cells(
    q: Tensor, weights: Tensor, keys: Cache, slots: Indices, counts: Indices, top: int
) -> Indices:
    """The `top` best of each token's first `counts` entries, then -1 for any that are lacking.

    `keys` has one head. An entry's score sums weights * relu(q . key) over the query heads.
    """
    best = slots.new_full((len(q), top), -1)
    for slot in slots.unique():
        tokens = torch.where(slots == slot)[0]
        k = from_entries(keys[slot, 0, : int(counts[tokens].max())])
        for rows in tokens.split(max(1, _VALUES_AT_ONCE // max(len(k) * weights.shape[1], 1))):
            scores = (q[rows].unflatten(1, (weights.shape[1], -1)) @ k.T).relu()
            scores = (scores * weights[rows, :, None]).sum(1)
            unwritten = torch.arange(len(k), device=q.device) >= counts[rows, None]
            found = scores.masked_fill(unwritten, -torch.inf).topk(min(top, len(k))).indices
            best[rows, : found.shape[1]] = found.masked_fill(found >= counts[rows, None], -1)
    return best


def _mates_shapes(call: Any) -> list[tuple[int, ...]]:
    heads = call.buckets.shape[3] // call.rounds
    return [(call.slots.shape[0], heads, call.rounds * (call.before + 1) * call.chunk)]


@define(shapes=_mates_shapes)
def bucket_mates(
    buckets: Cache,
    slots: Indices,
    positions: Indices,
    lengths: Indices,
    rounds: int,
    chunk: int,
    before: int,
    multiple: int,
    least: int,
) -> Indices:
    """The positions in each token's chunk and the `before` ahead of it, once sorted by bucket.

    `buckets` is a cache with one head, and a value for each head and round. The result is [tokens,
    heads, rounds * (before + 1) * chunk]. A first input of more than `least` tokens is padded to a
    `multiple`, and its rounds run on into each other. A step holds each input whole.
    """
    heads = buckets.shape[3] // rounds
    width = (before + 1) * chunk
    mates = slots.new_empty(len(slots), heads, rounds * width)
    offsets = torch.arange(width, device=slots.device)
    for slot, length in torch.stack([slots, lengths], dim=1).unique(dim=0).tolist():
        rows = torch.where((slots == slot) & (lengths == length))[0]
        is_first = bool(positions[rows[0]] == 0)
        padded = length + (-length % multiple if is_first and length > least else 0)
        hashes = buckets[slot, 0, :length].T.unflatten(0, (heads, rounds))
        order = functional.pad(hashes, (0, padded - length), value=torch.inf).argsort(stable=True)
        places = (order.argsort()[:, :, positions[rows], None] // chunk - before) * chunk + offsets
        starts = torch.arange(rounds, device=slots.device)[:, None, None] * padded
        places = (starts + places) % (rounds * padded) if is_first else starts + places % padded
        found = order.flatten(1).gather(1, places.flatten(1)).view_as(places)
        found = found if padded > chunk else offsets.expand_as(places)
        mates[rows] = found.permute(2, 0, 1, 3).flatten(2)
    return mates
