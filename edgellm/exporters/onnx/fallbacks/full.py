"""Attention with no cache, and relative position bias."""

from collections.abc import Callable
from typing import Any

from edgellm.exporters.onnx.fallbacks.dense import columns_of
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS
from edgellm.exporters.onnx.nodes import FLOAT, INT64, OpNode, Value, loop, shaped, size


def _bucket_of(op: Any, node: OpNode, distances: Value) -> Value:
    reach = size(node.buckets, 0) // 2
    clamped = op.Min(op.Max(distances, -reach), reach)
    return op.Gather(op.Cast(node.buckets, to=INT64), op.Add(clamped, reach))


def shared_bias(op: Any, node: OpNode, distances: Value) -> Value:
    """[heads, ...], where all queries have the same row of bias."""
    by_head = op.Reshape(node.query_bias, [node.heads, -1])
    return op.Gather(by_head, _bucket_of(op, node, distances), axis=1)


def indices(op: Any, x: Value, axis: int) -> Value:
    return op.Range(0, op.Squeeze(op.Shape(x, start=axis, end=axis + 1)), 1)


def attended(op: Any, node: OpNode, batched: Callable[[str], Value], visible: Value) -> Value:
    """`batched` gives an input as [batch, length, width]. `visible` broadcasts over the scores."""

    def by_head(x: Value, order: tuple[int, ...] = (0, 2, 1, 3)) -> Value:
        return op.Transpose(op.Reshape(x, [0, 0, node.heads, -1]), perm=order)

    q, k, v = map(batched, "qkv")
    scores = op.MatMul(by_head(op.Mul(q, node.scale)), by_head(k, (0, 2, 3, 1)))
    if node.buckets:
        positions = indices(op, q, 1)
        distances = op.Sub(op.Unsqueeze(positions, [1]), positions)
        if shaped(node.query_bias).shape[0] == 1 and not node.key_bias:
            scores = op.Add(scores, shared_bias(op, node, distances))
        else:
            buckets = op.Expand(_bucket_of(op, node, distances), op.Shape(scores))
            table = by_head(batched("query_bias"))
            scores = op.Add(scores, op.GatherElements(table, buckets, axis=3))
            if node.key_bias:
                table = by_head(batched("key_bias"), (0, 2, 3, 1))
                scores = op.Add(scores, op.GatherElements(table, buckets, axis=2))
    mask = op.Mul(op.Sub(op.Cast(visible, to=FLOAT), 1.0), 1e30)
    y = op.MatMul(op.Softmax(op.Add(scores, mask), axis=-1), by_head(v))
    return op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [-1, node.heads * node.head_size])


@FALLBACKS.register
def full_attention(op: Any, node: OpNode) -> Value:
    def batched(name: str) -> Value:
        width = node.heads * node.head_size
        x = columns_of(op, node, name, width) if name in node.schema.offsets else node[name]
        return op.Unsqueeze(x, [0])

    rows = op.Sub(indices(op, node.k, 0), op.Reshape(node.starts, [1, 1, -1, 1]))
    inside = op.And(op.GreaterOrEqual(rows, 0), op.Less(rows, op.Reshape(node.spans, [-1, 1])))
    return attended(op, node, batched, inside)


@FALLBACKS.register
def projected_attention(op: Any, node: OpNode) -> Value:
    def add_text(op: Any, y: Value, start: Value) -> Value:
        rows = op.Transpose(op.NonZero(op.Equal(node.starts, start)))

        def by_head(x: Value, order: tuple[int, ...] = (1, 0, 2)) -> Value:
            return op.Transpose(op.Reshape(x, [0, -1, node.head_size]), perm=order)

        keys, values = (
            op.MatMul(op.Transpose(op.GatherND(projection, rows)), op.GatherND(x, rows))
            for projection, x in ((node.key_projection, node.k), (node.value_projection, node.v))
        )
        keys = by_head(op.Mul(keys, node.head_size**-0.5), (1, 2, 0))
        weights = op.Softmax(op.MatMul(by_head(op.GatherND(node.q, rows)), keys), axis=-1)
        text = op.Transpose(op.MatMul(weights, by_head(values)), perm=[1, 0, 2])
        return op.ScatterND(y, rows, op.Reshape(text, [0, -1]))

    zeros = op.ConstantOfShape(op.Shape(node.q))
    return loop(op, add_text, [zeros], [(op.Unique(node.starts), INT64)])
