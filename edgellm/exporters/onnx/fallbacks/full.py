"""Attention with no cache, and gains by distance."""

from typing import Any

import onnx_ir as ir

from edgellm.exporters.onnx.nodes import Value, attribute, find_input, get_input, size


def bucket_of(op: Any, node: ir.Node, distances: Value, buckets: Value) -> Value:
    reach = size(get_input(node, "buckets"), 0) // 2
    places = op.Add(op.Min(op.Max(distances, -reach), reach), reach)
    return op.Gather(op.Cast(buckets, to=ir.DataType.INT64), places)


def shared_gains(op: Any, node: ir.Node, distances: Value, buckets: Value, gains: Value) -> Value:
    """[heads, ...], where all queries have the same row of gains."""
    by_head = op.Reshape(gains, [attribute(node, "heads"), -1])
    return op.Gather(by_head, bucket_of(op, node, distances, buckets), axis=1)


def indices(op: Any, x: Value, axis: int) -> Value:
    return op.Range(0, op.Squeeze(op.Shape(x, start=axis, end=axis + 1)), 1)


def attended(
    op: Any, node: ir.Node, qkv: list[Value], visible: Value, relative: list[Value]
) -> Value:
    """[tokens, width], from q, k, v and any gains for each token, all [batch, length, width].

    `visible` is [batch, 1, queries or 1, keys].
    """
    heads, (buckets, query_gains, key_gains) = attribute(node, "heads"), relative
    width = heads * attribute(node, "head_size")

    def by_head(x: Value, order: tuple[int, ...] = (0, 2, 1, 3)) -> Value:
        return op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=order)

    q, k, v = qkv
    scores = op.MatMul(by_head(op.Mul(q, attribute(node, "scale"))), by_head(k, (0, 2, 3, 1)))
    if buckets is not None:
        places = indices(op, q, 1)
        distances = op.Sub(op.Unsqueeze(places, [1]), places)
        if has_shared_gains(node):
            scores = op.Add(scores, shared_gains(op, node, distances, buckets, query_gains))
        else:
            own = op.Expand(bucket_of(op, node, distances, buckets), op.Shape(scores))
            scores = op.Add(scores, op.GatherElements(by_head(query_gains), own, axis=3))
            if key_gains is not None:
                gains = op.GatherElements(by_head(key_gains, (0, 2, 3, 1)), own, axis=2)
                scores = op.Add(scores, gains)
    hidden = op.Mul(op.Sub(op.Cast(visible, to=ir.DataType.FLOAT), 1.0), 1e30)
    y = op.MatMul(op.Softmax(op.Add(scores, hidden), axis=-1), by_head(v))
    return op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [-1, width])


def has_shared_gains(node: ir.Node) -> bool:
    shape = get_input(node, "query_gains").shape
    return shape is not None and shape[0] == 1 and not find_input(node, "key_gains")


def full_attention(
    op: Any,
    node: ir.Node,
    q: Value,
    k: Value,
    v: Value,
    starts: Value,
    spans: Value,
    buckets: Value,
    query_gains: Value,
    key_gains: Value,
) -> Value:
    width = attribute(node, "heads") * attribute(node, "head_size")
    offsets = (attribute(node, f"{name}_offset") for name in ("query", "key", "value"))
    qkv = [
        op.Unsqueeze(op.Slice(x, [offset], [offset + width], [1]), [0])
        for x, offset in zip((q, k, v), offsets, strict=True)
    ]
    places = op.Sub(indices(op, k, 0), op.Reshape(starts, [1, 1, -1, 1]))
    inside = op.And(op.GreaterOrEqual(places, 0), op.Less(places, op.Reshape(spans, [-1, 1])))
    gains = [x and op.Unsqueeze(x, [0]) for x in (query_gains, key_gains)]
    return attended(op, node, qkv, inside, [buckets, *gains])


def projected_attention(
    op: Any,
    node: ir.Node,
    q: Value,
    k: Value,
    v: Value,
    key_shares: Value,
    value_shares: Value,
    starts: Value,
) -> Value:
    head_size = attribute(node, "head_size")

    def add_text(op: Any, y: Value, start: Value) -> Value:
        rows = op.Transpose(op.NonZero(op.Equal(starts, start)))

        def by_head(x: Value, order: tuple[int, ...] = (1, 0, 2)) -> Value:
            return op.Transpose(op.Reshape(x, [0, -1, head_size]), perm=order)

        keys, values = (
            op.MatMul(op.Transpose(op.GatherND(shares, rows)), op.GatherND(x, rows))
            for shares, x in ((key_shares, k), (value_shares, v))
        )
        keys = by_head(op.Mul(keys, head_size**-0.5), (1, 2, 0))
        weights = op.Softmax(op.MatMul(by_head(op.GatherND(q, rows)), keys), axis=-1)
        own = op.Transpose(op.MatMul(weights, by_head(values)), perm=[1, 0, 2])
        return op.ScatterND(y, rows, op.Reshape(own, [0, -1]))

    inputs = [ir.val("y", ir.DataType.FLOAT), ir.val("start", ir.DataType.INT64)]
    body = op.builder.subgraph(add_text, inputs, [ir.val("next_y", ir.DataType.FLOAT)])
    return op.Scan(op.ConstantOfShape(op.Shape(q)), op.Unique(starts), body=body, num_scan_inputs=1)
