"""Attention to some cache entries, and the ops that write and choose them. Loops bound memory."""

from typing import Any

from edgellm.exporters.onnx.fallbacks.cache_entries import entry_indices, from_entries, written
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS
from edgellm.exporters.onnx.nodes import FLOAT, INT64, OpNode, Value, cache_head_size, loop, size
from edgellm.ops import NO_WEIGHT


def _first_entries(op: Any, cache: Value, slot: Value, count: Value) -> Value:
    ends = op.Concat(op.Add(slot, 1), count, axis=0)
    return op.Slice(cache, op.Concat(slot, [0], axis=0), ends, [0, 2])


@FALLBACKS.register
def store(op: Any, node: OpNode) -> Value:
    heads = op.Reshape(node.x, [0, size(node.cache, 1), -1])
    return written(op, node, node.cache, heads, node.stride)


@FALLBACKS.register
def sparse_attention(op: Any, node: OpNode) -> tuple[Value, Value]:
    kv_heads = size(node.keys, 1)
    sets, runs = size(node.run_starts, 1), size(node.run_starts, 2)
    capacity = op.Shape(node.keys, start=2, end=3)
    by_head = [kv_heads, size(node.q, 1) // cache_head_size(node.keys) // kv_heads, -1]
    set_of_head = [head * sets // kv_heads for head in range(kv_heads)]
    ends = op.CumSum(node.run_lengths, 2)

    def attend(op: Any, q: Value, slot: Value, shifts: Value, ends: Value, *bias: Value) -> Any:
        total = op.Slice(ends, [-1], [runs], [1])
        most = op.Max(op.ReduceMax(total, keepdims=0), 1)
        order = op.Range(0, most, 1)
        passed = op.GreaterOrEqual(order, op.Unsqueeze(ends, [2]))
        run = op.Min(op.ReduceSum(op.Cast(passed, to=INT64), [1], keepdims=0), runs - 1)
        real = op.Less(order, total)
        entries = op.Add(op.GatherElements(shifts, run, axis=1), order)
        entries = op.Mod(op.Mul(entries, op.Cast(real, to=INT64)), capacity)
        entries = op.Unsqueeze(op.Gather(entries, set_of_head), [2])
        indices = entry_indices(op, slot, kv_heads, entries)
        real = op.Unsqueeze(op.Gather(real, set_of_head), [1])
        k, v = (from_entries(op, op.GatherND(c, indices), c) for c in (node.keys, node.values))
        scores = op.MatMul(op.Reshape(q, by_head), op.Transpose(k, perm=[0, 2, 1]))
        if bias:
            listed = op.Slice(op.Reshape(*bias, by_head), [0], op.Reshape(most, [1]), [2])
            scores = op.Add(scores, listed)
        scores = op.Where(real, scores, op.Constant(value_float=NO_WEIGHT))
        peak = op.ReduceMax(scores, [2])
        weights = op.Exp(op.Sub(scores, peak))
        sums = op.ReduceSum(weights, [2])
        y = op.MatMul(op.Div(op.Mul(weights, op.Cast(real, to=FLOAT)), sums), v)
        return op.Reshape(y, [-1]), op.Reshape(op.Add(op.Log(sums), peak), [-1])

    rows = [(op.Mul(node.q, node.scale), FLOAT), (node.slots, INT64)]
    rows += [(op.Sub(op.Add(node.run_starts, node.run_lengths), ends), INT64), (ends, INT64)]
    rows += [(node.attention_bias, FLOAT)] if node.attention_bias else []
    return loop(op, attend, [], rows, [FLOAT] * 2)


@FALLBACKS.register
def top_cells(op: Any, node: OpNode) -> Value:
    head_size = cache_head_size(node.keys)

    def choose(op: Any, q: Value, weights: Value, slot: Value, count: Value) -> Value:
        slot, count = op.Reshape(slot, [1]), op.Reshape(count, [1])
        # At least one entry, since some operators refuse an empty tensor.
        keys = from_entries(op, _first_entries(op, node.keys, slot, op.Max(count, 1)), node.keys)
        q = op.Transpose(op.Reshape(q, [-1, head_size]))
        scores = op.MatMul(op.Relu(op.MatMul(op.Reshape(keys, [-1, head_size]), q)), weights)
        lacking = op.Expand(op.Constant(value_float=float("-inf")), [node.top])
        best = op.TopK(op.Concat(scores, lacking, axis=0), [node.top], _outputs=2)[1]
        return op.Where(op.Less(best, count), best, -1)

    rows = [(node.q, FLOAT), (node.weights, FLOAT), (node.slots, INT64), (node.counts, INT64)]
    return loop(op, choose, [], rows, [INT64])


@FALLBACKS.register
def bucket_mates(op: Any, node: OpNode) -> Value:
    """The runtime gives such a model one sequence's input at a time."""
    rounds, chunk, before = node.rounds, node.chunk, node.before
    heads = size(node.buckets, 3) // rounds
    offsets = [*range((before + 1) * chunk)]
    slot, start, length = (op.Slice(node[x], [0], [1]) for x in ("slots", "positions", "lengths"))
    is_first = op.Equal(start, 0)
    is_padded = op.And(is_first, op.Greater(length, node.least))
    padding = op.Where(is_padded, op.Mod(op.Neg(length), node.multiple), 0)
    padded = op.Add(length, padding)

    hashes = _first_entries(op, node.buckets, slot, length)
    hashes = op.Transpose(op.Reshape(hashes, [-1, heads, rounds]), perm=[1, 2, 0])
    hashes = op.Pad(hashes, op.Concat([0] * 5, padding, axis=0), float("inf"))
    # Of equal values, TopK puts the earlier first.
    order = op.TopK(hashes, padded, largest=0, _outputs=2)[1]
    ranks = op.Gather(op.TopK(order, padded, largest=0, _outputs=2)[1], node.positions, axis=2)
    places = op.Add(op.Unsqueeze(op.Mul(op.Sub(op.Div(ranks, chunk), before), chunk), [3]), offsets)
    starts = op.Mul(op.Reshape(op.Range(0, rounds, 1), [-1, 1, 1]), padded)
    running_on = op.Mod(op.Add(starts, places), op.Mul(padded, rounds))
    places = op.Where(is_first, running_on, op.Add(starts, op.Mod(places, padded)))
    found = op.GatherElements(
        op.Reshape(order, [heads, -1]), op.Reshape(places, [heads, -1]), axis=1
    )
    found = op.Where(op.Greater(padded, chunk), op.Reshape(found, op.Shape(places)), offsets)
    return op.Reshape(op.Transpose(found, perm=[2, 0, 1, 3]), [0, heads, -1])
