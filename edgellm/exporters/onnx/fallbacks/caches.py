"""Rotary positions, and writing and reading a KV cache."""

from typing import Any

from edgellm.exporters.onnx.fallbacks.cache_entries import from_entries, written
from edgellm.exporters.onnx.fallbacks.dense import columns_of, normalized
from edgellm.exporters.onnx.fallbacks.full import shared_bias
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS
from edgellm.exporters.onnx.nodes import OpNode, Value, cache_head_size, size


def _rotated(op: Any, node: OpNode, heads: Value, head_size: int) -> Value:
    if node.cos is None:
        return heads
    pairs = size(node.cos, 1)
    cos, sin = op.Unsqueeze(node.cos, [1]), op.Unsqueeze(node.sin, [1])
    a, b = op.Slice(heads, [0], [pairs], [2]), op.Slice(heads, [pairs], [2 * pairs], [2])
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if 2 * pairs < head_size:
        parts.append(op.Slice(heads, [2 * pairs], [head_size], [2]))
    return op.Concat(*parts, axis=2)


def _heads(op: Any, node: OpNode, name: str, heads: int) -> Value:
    head_size = cache_head_size(node.keys)
    x = op.Reshape(columns_of(op, node, name, heads * head_size), [-1, heads, head_size])
    norm = node[f"{name}_norm"]
    return normalized(op, x, norm, node.epsilon) if norm else x


@FALLBACKS.register
def rotary(op: Any, node: OpNode) -> Value:
    heads = op.Reshape(node.x, [0, -1, node.head_size])
    return op.Reshape(_rotated(op, node, heads, node.head_size), [0, -1])


@FALLBACKS.register
def store_kv(op: Any, node: OpNode) -> tuple[Value, Value]:
    k, v = (_heads(op, node, name, size(node.keys, 1)) for name in "kv")
    k = _rotated(op, node, k, cache_head_size(node.keys))
    return written(op, node, node.keys, k), written(op, node, node.values, v)


@FALLBACKS.register
def attention(op: Any, node: OpNode) -> Value:
    kv_heads = size(node.keys, 1)
    head_size = cache_head_size(node.keys)
    group = node.heads // kv_heads
    q = op.Mul(_rotated(op, node, _heads(op, node, "q", node.heads), head_size), node.scale)
    q = op.Transpose(op.Reshape(q, [-1, kv_heads, group, head_size]), perm=[1, 0, 2, 3])

    # Only the slots and entries in use are read, so the rest of the cache stays untouched.
    capacity = op.Shape(node.keys, start=2, end=3)
    entries = op.Min(op.Add(op.ReduceMax(node.positions), 1), capacity)
    first, end = op.ReduceMin(node.slots), op.Add(op.ReduceMax(node.slots), 1)

    def in_use(cache: Value) -> Value:  # [kv_heads, slots * entries, head_size]
        part = op.Slice(
            cache, op.Concat(first, [0], axis=0), op.Concat(end, entries, axis=0), [0, 2]
        )
        by_head = op.Transpose(from_entries(op, part, cache), perm=[1, 0, 2, 3])
        return op.Reshape(by_head, [kv_heads, -1, head_size])

    # [tokens, slots, entries]. An entry holds the latest position that maps to it.
    position = op.Reshape(node.positions, [-1, 1, 1])
    age = op.Mod(op.Sub(position, op.Range(0, op.Squeeze(entries), 1)), capacity)
    recent = op.LessOrEqual(age, op.Min(position, node.window - 1) if node.window else position)
    slot_ids = op.Unsqueeze(op.Range(op.Squeeze(first), op.Squeeze(end), 1), [1])
    visible = op.And(recent, op.Equal(op.Reshape(node.slots, [-1, 1, 1]), slot_ids))
    mask = op.Where(op.Reshape(visible, [0, 1, -1]), op.Constant(value_float=0.0), float("-inf"))
    if node.buckets is not None:
        ages = op.Reshape(op.Expand(age, op.Shape(visible)), [0, -1])
        bias = op.Unsqueeze(shared_bias(op, node, ages), [0])
        bias = op.Reshape(bias, [kv_heads, group, 0, 0])
        mask = op.Add(mask, op.Transpose(bias, perm=[0, 2, 1, 3]))

    flat = op.Reshape(q, [kv_heads, -1, head_size])
    scores = op.MatMul(flat, op.Transpose(in_use(node.keys), perm=[0, 2, 1]))
    by_token = op.Reshape(scores, op.Concat(op.Shape(q, end=3), [-1], axis=0))
    weights = op.Reshape(op.Softmax(op.Add(by_token, mask), axis=-1), op.Shape(scores))
    y = op.Reshape(op.MatMul(weights, in_use(node.values)), [kv_heads, -1, group, head_size])
    return op.Reshape(op.Transpose(y, perm=[1, 0, 2, 3]), [-1, node.heads * head_size])
