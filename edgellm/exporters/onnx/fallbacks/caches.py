"""Rotary positions, and writing and reading a KV cache."""

from typing import Any

import onnx_ir as ir

from edgellm.exporters.onnx.fallbacks.cache_entries import from_entries, to_entries
from edgellm.exporters.onnx.fallbacks.dense import normalized
from edgellm.exporters.onnx.fallbacks.full import shared_gains
from edgellm.exporters.onnx.nodes import Value, attribute, cache_head_size, get_input, size


def _rotated(op: Any, heads: Value, cos: Value, sin: Value, node: ir.Node, head_size: int) -> Value:
    if cos is None:
        return heads
    pairs = size(get_input(node, "cos"), 1)
    cos, sin = op.Unsqueeze(cos, [1]), op.Unsqueeze(sin, [1])
    a, b = op.Slice(heads, [0], [pairs], [2]), op.Slice(heads, [pairs], [2 * pairs], [2])
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if 2 * pairs < head_size:
        parts.append(op.Slice(heads, [2 * pairs], [head_size], [2]))
    return op.Concat(*parts, axis=2)


def _heads(op: Any, node: ir.Node, x: Value, offset: str, heads: int, norm: Value) -> Value:
    start, head_size = attribute(node, offset), cache_head_size(get_input(node, "keys"))
    part = op.Reshape(
        op.Slice(x, [start], [start + heads * head_size], [1]), [-1, heads, head_size]
    )
    return part if norm is None else normalized(op, part, norm, attribute(node, "epsilon"))


def rotary(op: Any, node: ir.Node, x: Value, cos: Value, sin: Value) -> Value:
    head_size = attribute(node, "head_size")
    heads = op.Reshape(x, [0, -1, head_size])
    return op.Reshape(_rotated(op, heads, cos, sin, node, head_size), [0, -1])


def store_kv(
    op: Any,
    node: ir.Node,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    slots: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    k_norm: Value,
    v_norm: Value,
) -> tuple[Value, Value]:
    cache = get_input(node, "keys")
    heads, head_size = size(cache, 1), cache_head_size(cache)
    k = _heads(op, node, k, "key_offset", heads, k_norm)
    k = _rotated(op, k, cos, sin, node, head_size)
    v = _heads(op, node, v, "value_offset", heads, v_norm)

    # [tokens, heads, 3]: the slot, head and cell of each row to write.
    cells = op.Mod(positions, op.Shape(keys, start=2, end=3))
    slot_and_cell = op.Add(
        op.Mul(op.Reshape(slots, [-1, 1, 1]), [1, 0, 0]),
        op.Mul(op.Reshape(cells, [-1, 1, 1]), [0, 0, 1]),
    )
    head = op.Constant(value=ir.tensor([[0, h, 0] for h in range(heads)], ir.DataType.INT64))
    places = op.Add(slot_and_cell, head)
    return (
        op.ScatterND(keys, places, to_entries(op, k, cache)),
        op.ScatterND(values, places, to_entries(op, v, cache)),
    )


def attention(
    op: Any,
    node: ir.Node,
    q: Value,
    keys: Value,
    values: Value,
    slots: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    buckets: Value,
    query_gains: Value,
    q_norm: Value,
) -> Value:
    stored = get_input(node, "keys")
    kv_heads, head_size = size(stored, 1), cache_head_size(stored)
    heads, window = attribute(node, "heads"), attribute(node, "window")
    group = heads // kv_heads
    q = _heads(op, node, q, "query_offset", heads, q_norm)
    q = op.Mul(_rotated(op, q, cos, sin, node, head_size), attribute(node, "scale"))
    q = op.Transpose(op.Reshape(q, [-1, kv_heads, group, head_size]), perm=[1, 0, 2, 3])

    # Only the slots and cells in use are read, so the rest of the cache stays untouched.
    capacity = op.Shape(keys, start=2, end=3)
    cells = op.Min(op.Add(op.ReduceMax(positions), 1), capacity)
    first, end = op.ReduceMin(slots), op.Add(op.ReduceMax(slots), 1)

    def in_use(cache: Value) -> Value:  # [kv_heads, slots * cells, head_size]
        part = op.Slice(cache, op.Concat(first, [0], axis=0), op.Concat(end, cells, axis=0), [0, 2])
        by_head = op.Transpose(from_entries(op, part, stored), perm=[1, 0, 2, 3])
        return op.Reshape(by_head, [kv_heads, -1, head_size])

    # [tokens, slots, cells]. A cell holds the latest position that maps to it.
    position = op.Reshape(positions, [-1, 1, 1])
    age = op.Mod(op.Sub(position, op.Range(0, op.Squeeze(cells), 1)), capacity)
    recent = op.LessOrEqual(age, op.Min(position, window - 1) if window else position)
    slot_ids = op.Unsqueeze(op.Range(op.Squeeze(first), op.Squeeze(end), 1), [1])
    visible = op.And(recent, op.Equal(op.Reshape(slots, [-1, 1, 1]), slot_ids))
    mask = op.Where(op.Reshape(visible, [0, 1, -1]), op.Constant(value_float=0.0), float("-inf"))
    if buckets is not None:
        ages = op.Reshape(op.Expand(age, op.Shape(visible)), [0, -1])
        gains = op.Unsqueeze(shared_gains(op, node, ages, buckets, query_gains), [0])
        gains = op.Reshape(gains, [kv_heads, group, 0, 0])
        mask = op.Add(mask, op.Transpose(gains, perm=[0, 2, 1, 3]))

    flat = op.Reshape(q, [kv_heads, -1, head_size])
    scores = op.MatMul(flat, op.Transpose(in_use(keys), perm=[0, 2, 1]))
    by_token = op.Reshape(scores, op.Concat(op.Shape(q, end=3), [-1], axis=0))
    weights = op.Reshape(op.Softmax(op.Add(by_token, mask), axis=-1), op.Shape(scores))
    y = op.Reshape(op.MatMul(weights, in_use(values)), [kv_heads, -1, group, head_size])
    return op.Reshape(op.Transpose(y, perm=[1, 0, 2, 3]), [-1, heads * head_size])
