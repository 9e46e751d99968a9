"""The router, and the experts as a loop over those that some token chose."""

from typing import Any

import onnx_ir as ir

from edgellm.bundle.manifest import TILE_ROWS
from edgellm.exporters.onnx.fallbacks.dense import activated, gated, normalized, product
from edgellm.exporters.onnx.nodes import Value, attribute, get_input, size

_FLOAT = ir.DataType.FLOAT


def router(op: Any, node: ir.Node, x: Value, weight: Value, norm: Value) -> tuple[Value, Value]:
    if norm is not None:
        x = normalized(op, x, norm, attribute(node, "epsilon"))
    scores, renormalize = op.Gemm(x, weight, transB=1), attribute(node, "renormalize")
    scores = scores if renormalize else op.Softmax(scores)
    best, chosen = op.TopK(scores, [attribute(node, "top")], _outputs=2)
    return chosen, op.Mul(op.Softmax(best) if renormalize else best, attribute(node, "scale"))


def experts(
    op: Any,
    node: ir.Node,
    x: Value,
    chosen: Value,
    shares: Value,
    up: Value,
    down: Value,
    up_scales: Value,
    down_scales: Value,
    norm: Value,
    residual: Value,
) -> Value:
    if norm is not None:
        x = normalized(op, x, norm, attribute(node, "epsilon"))
    hidden, inner = size(get_input(node, "x"), 1), attribute(node, "inner")

    def multiply(op: Any, x: Value, expert: Value, name: str, inputs: int) -> Value:
        weight, scales = (up, up_scales) if name == "up" else (down, down_scales)
        stored = get_input(node, name)
        length = size(stored, 0) // attribute(node, "count")
        own = op.Range(op.Mul(expert, length), op.Mul(op.Add(expert, 1), length), 1)
        shape = (length * (TILE_ROWS if scales else 1), inputs)
        return product(
            op, x, op.Gather(weight, own), scales and op.Gather(scales, own), stored, shape
        )

    def add_expert(op: Any, total: Value, expert: Value) -> Value:
        places = op.Transpose(op.NonZero(op.Equal(chosen, expert)))
        tokens = op.Slice(places, [0], [1], [1])
        y = multiply(op, op.GatherND(x, tokens), expert, "up", hidden)
        if limit := node.attributes.get_float("limit"):
            gate, rest = op.Split(y, axis=1, num_outputs=2, _outputs=2)
            y = op.Concat(op.Min(gate, limit), op.Clip(rest, -limit, limit), axis=1)
        y = (gated if attribute(node, "gated") else activated)(op, y, attribute(node, "activation"))
        y = multiply(op, op.Slice(y, [0], [inner], [1]), expert, "down", inner)
        y = op.Mul(op.Slice(y, [0], [hidden], [1]), op.Unsqueeze(op.GatherND(shares, places), [1]))
        # Unlike ScatterND, this is safe on several threads when a token chose one expert twice.
        return op.ScatterElements(total, op.Expand(tokens, op.Shape(y)), y, reduction="add")

    body = op.builder.subgraph(
        add_expert,
        [ir.val("total", _FLOAT), ir.val("expert", ir.DataType.INT64)],
        [ir.val("next_total", _FLOAT)],
    )
    y = op.Scan(op.ConstantOfShape(op.Shape(x)), op.Unique(chosen), body=body, num_scan_inputs=1)
    return y if residual is None else op.Add(y, residual)
