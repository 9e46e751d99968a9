"""The router, and the experts as a loop over those that some token is routed to."""

from typing import Any

from edgellm.bundle.formats import TILE_ROWS
from edgellm.exporters.onnx.fallbacks.dense import activated, added, gated, matmul, normalized_x
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS
from edgellm.exporters.onnx.nodes import INT64, OpNode, Value, loop, size
from edgellm.ops.schema import scales_of


@FALLBACKS.register
def router(op: Any, node: OpNode) -> tuple[Value, Value]:
    scores = op.Gemm(normalized_x(op, node), node.weight, transB=1)
    scores = scores if node.renormalize else op.Softmax(scores)
    best, expert_ids = op.TopK(scores, [node.top], _outputs=2)
    return expert_ids, op.Mul(op.Softmax(best) if node.renormalize else best, node.scale)


@FALLBACKS.register
def experts(op: Any, node: OpNode) -> Value:
    x = normalized_x(op, node)
    hidden = size(node.x, 1)

    def project(op: Any, x: Value, expert: Value, name: str, inputs: int) -> Value:
        stack, scales = node[name], node[scales_of(name)]
        length = size(stack, 0) // node.count
        rows = op.Range(op.Mul(expert, length), op.Mul(op.Add(expert, 1), length), 1)
        shape = (length * (TILE_ROWS if scales else 1), inputs)
        weight = op.Gather(stack, rows)
        return matmul(op, x, weight, scales and op.Gather(scales, rows), stack, shape)

    def add_expert(op: Any, total: Value, expert: Value) -> Value:
        routed = op.Transpose(op.NonZero(op.Equal(node.expert_ids, expert)))
        tokens = op.Slice(routed, [0], [1], [1])
        y = project(op, op.GatherND(x, tokens), expert, "up", hidden)
        if node.limit:
            gate, up = op.Split(y, axis=1, num_outputs=2, _outputs=2)
            y = op.Concat(op.Min(gate, node.limit), op.Clip(up, -node.limit, node.limit), axis=1)
        y = (gated if node.gated else activated)(op, y, node.activation)
        y = project(op, op.Slice(y, [0], [node.inner], [1]), expert, "down", node.inner)
        weights = op.Unsqueeze(op.GatherND(node.routing_weights, routed), [1])
        y = op.Mul(op.Slice(y, [0], [hidden], [1]), weights)
        # Unlike ScatterND, this is safe on several threads when a token has one expert twice.
        return op.ScatterElements(total, op.Expand(tokens, op.Shape(y)), y, reduction="add")

    zeros = op.ConstantOfShape(op.Shape(x))
    y = loop(op, add_expert, [zeros], [(op.Unique(node.expert_ids), INT64)])
    return added(op, y, node.residual)
