"""Attention to some cells, and the ops that write and choose them. Loops keep memory linear."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from edgellm.exporters.onnx.fallbacks.cache_entries import from_entries, to_entries
from edgellm.exporters.onnx.nodes import Value, attribute, cache_head_size, get_input, size
from edgellm.ops import NO_WEIGHT

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _each_token(
    op: Any,
    body: Callable[..., Any],
    rows: list[tuple[Value, ir.DataType]],
    results: list[ir.DataType],
) -> Any:
    inputs = [ir.val(f"row_{index}", dtype) for index, (_, dtype) in enumerate(rows)]
    outputs = [ir.val(f"result_{index}", dtype) for index, dtype in enumerate(results)]
    return op.Scan(
        *(value for value, _ in rows),
        body=op.builder.subgraph(body, inputs, outputs),
        num_scan_inputs=len(rows),
        _outputs=len(results),
    )


def _places(op: Any, slots: Value, heads: int, cells: Value) -> Value:
    """[..., heads, n, 3], for GatherND and ScatterND. `cells` is [..., heads or 1, n, 1]."""
    head = op.Constant(value=ir.tensor([[[0, h, 0]] for h in range(heads)], _INT64))
    return op.Add(op.Add(op.Mul(slots, [1, 0, 0]), op.Mul(cells, [0, 0, 1])), head)


def store(op: Any, node: ir.Node, x: Value, cache: Value, slots: Value, positions: Value) -> Value:
    stored, stride = get_input(node, "cache"), attribute(node, "stride")
    heads, column = size(stored, 1), [-1, 1, 1, 1]
    cells = op.Mod(op.Div(positions, stride), op.Shape(cache, start=2, end=3))
    places = _places(op, op.Reshape(slots, column), heads, op.Reshape(cells, column))
    new = op.Unsqueeze(to_entries(op, op.Reshape(x, [0, heads, -1]), stored), [2])
    if stride > 1:
        last = op.Equal(op.Mod(positions, stride), stride - 1)
        places, new = (op.Compress(part, last, axis=0) for part in (places, new))
    return op.ScatterND(cache, places, new)


def sparse_attention(
    op: Any,
    node: ir.Node,
    q: Value,
    keys: Value,
    values: Value,
    slots: Value,
    firsts: Value,
    counts: Value,
    gains: Value,
) -> tuple[Value, Value]:
    stored, listed = get_input(node, "keys"), get_input(node, "firsts")
    kv_heads, head_size, sets = size(stored, 1), cache_head_size(stored), size(listed, 1)
    heads, capacity = size(get_input(node, "q"), 1) // head_size, op.Shape(keys, start=2, end=3)
    by_head = [kv_heads, heads // kv_heads, -1]
    own_set = [head * sets // kv_heads for head in range(kv_heads)]
    ends = op.CumSum(counts, 2)

    def attend(op: Any, q: Value, slot: Value, shifts: Value, ends: Value, *own: Value) -> Any:
        total = op.Slice(ends, [-1], [size(listed, 2)], [1])
        most = op.Max(op.ReduceMax(total, keepdims=0), 1)
        order = op.Range(0, most, 1)
        passed = op.GreaterOrEqual(order, op.Unsqueeze(ends, [2]))
        run = op.Min(op.ReduceSum(op.Cast(passed, to=_INT64), [1], keepdims=0), size(listed, 2) - 1)
        real = op.Less(order, total)
        cells = op.Mul(
            op.Add(op.GatherElements(shifts, run, axis=1), order), op.Cast(real, to=_INT64)
        )
        cells = op.Unsqueeze(op.Gather(op.Mod(cells, capacity), own_set), [2])
        places, real = (
            _places(op, slot, kv_heads, cells),
            op.Unsqueeze(op.Gather(real, own_set), [1]),
        )
        k, v = (from_entries(op, op.GatherND(cache, places), stored) for cache in (keys, values))
        scores = op.MatMul(op.Reshape(q, by_head), op.Transpose(k, perm=[0, 2, 1]))
        for gain in own:
            scores = op.Add(
                scores, op.Slice(op.Reshape(gain, by_head), [0], op.Reshape(most, [1]), [2])
            )
        scores = op.Where(real, scores, op.Constant(value_float=NO_WEIGHT))
        peak = op.ReduceMax(scores, [2])
        weights = op.Exp(op.Sub(scores, peak))
        sums = op.ReduceSum(weights, [2])
        y = op.MatMul(op.Div(op.Mul(weights, op.Cast(real, to=_FLOAT)), sums), v)
        return op.Reshape(y, [-1]), op.Reshape(op.Add(op.Log(sums), peak), [-1])

    rows = [(op.Mul(q, attribute(node, "scale")), _FLOAT), (slots, _INT64)]
    rows += [(op.Sub(op.Add(firsts, counts), ends), _INT64), (ends, _INT64)]
    y, totals = _each_token(
        op, attend, rows + [(gains, _FLOAT)] * (gains is not None), [_FLOAT] * 2
    )
    return y, totals


def top_cells(
    op: Any, node: ir.Node, q: Value, weights: Value, keys: Value, slots: Value, counts: Value
) -> Value:
    stored, top = get_input(node, "keys"), attribute(node, "top")
    head_size = cache_head_size(stored)

    def choose(op: Any, q: Value, weights: Value, slot: Value, count: Value) -> Value:
        slot, count = op.Reshape(slot, [1]), op.Reshape(count, [1])
        # At least one cell, since some operators refuse an empty tensor.
        ends = op.Concat(op.Add(slot, 1), op.Max(count, 1), axis=0)
        own = from_entries(op, op.Slice(keys, op.Concat(slot, [0], axis=0), ends, [0, 2]), stored)
        q = op.Transpose(op.Reshape(q, [-1, head_size]))
        scores = op.MatMul(op.Relu(op.MatMul(op.Reshape(own, [-1, head_size]), q)), weights)
        lacking = op.Expand(op.Constant(value_float=float("-inf")), [top])
        best = op.TopK(op.Concat(scores, lacking, axis=0), [top], _outputs=2)[1]
        return op.Where(op.Less(best, count), best, -1)

    rows = [(q, _FLOAT), (weights, _FLOAT), (slots, _INT64), (counts, _INT64)]
    return _each_token(op, choose, rows, [_INT64])


def bucket_mates(
    op: Any, node: ir.Node, buckets: Value, slots: Value, positions: Value, lengths: Value
) -> Value:
    """The runtime gives such a model one feed at a time."""
    rounds, chunk, before, multiple, least = (
        attribute(node, name) for name in ("rounds", "chunk", "before", "multiple", "least")
    )
    heads, offsets = size(get_input(node, "buckets"), 3) // rounds, [*range((before + 1) * chunk)]
    slot, start, length = (op.Slice(x, [0], [1]) for x in (slots, positions, lengths))
    is_first = op.Equal(start, 0)
    padding = op.Where(
        op.And(is_first, op.Greater(length, least)), op.Mod(op.Neg(length), multiple), 0
    )
    padded = op.Add(length, padding)

    ends = op.Concat(op.Add(slot, 1), length, axis=0)
    own = op.Slice(buckets, op.Concat(slot, [0], axis=0), ends, [0, 2])
    own = op.Transpose(op.Reshape(own, [-1, heads, rounds]), perm=[1, 2, 0])
    own = op.Pad(own, op.Concat([0] * 5, padding, axis=0), float("inf"))
    # Of equal values, TopK puts the earlier first.
    order = op.TopK(own, padded, largest=0, _outputs=2)[1]
    ranks = op.Gather(op.TopK(order, padded, largest=0, _outputs=2)[1], positions, axis=2)
    places = op.Add(op.Unsqueeze(op.Mul(op.Sub(op.Div(ranks, chunk), before), chunk), [3]), offsets)
    starts = op.Mul(op.Reshape(op.Range(0, rounds, 1), [-1, 1, 1]), padded)
    running_on = op.Mod(op.Add(starts, places), op.Mul(padded, rounds))
    places = op.Where(is_first, running_on, op.Add(starts, op.Mod(places, padded)))
    found = op.GatherElements(
        op.Reshape(order, [heads, -1]), op.Reshape(places, [heads, -1]), axis=1
    )
    found = op.Where(op.Greater(padded, chunk), op.Reshape(found, op.Shape(places)), offsets)
    return op.Reshape(op.Transpose(found, perm=[2, 0, 1, 3]), [0, heads, -1])
