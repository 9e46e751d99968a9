"""Replacing the stock operators whose last bits depend on how many tokens a step has.

ONNX Runtime computes a tensor's last few values with another formula than the rest, and chooses
the order of a sum by the tensor's shape. Quantized activations would magnify either difference.
"""

import onnx_ir as ir

from edgellm.exporters.onnx.emitter import Emitter
from edgellm.exporters.onnx.fallbacks import FALLBACKS
from edgellm.exporters.onnx.fallbacks.dense import summed
from edgellm.exporters.onnx.nodes import DOMAIN, FLOAT, constant, our_nodes, size
from edgellm.ops.dense import FUNCTIONS


def make_batch_invariant(graph: ir.Graph) -> None:
    """Leaves the replaced nodes in the graph, unused, and the order to be sorted again."""
    op = Emitter(graph)
    # No matmul took these over, and their fallbacks would use such operators.
    for ours in our_nodes(graph, "Gate", "Activation"):
        op.replace(ours.raw, [FALLBACKS.ops[ours.schema.name].function(op, ours)])
    for node in list(graph):
        if node.domain or not node.inputs:
            continue
        # Where one Torch op became several nodes, the values between them have no type or shape.
        ends = [value for value in (node.outputs[0], node.inputs[0]) if value is not None]
        is_float = all(value.dtype in {FLOAT, None} for value in ends)
        is_fixed = ends[0].shape is not None and ends[0].shape.is_static()
        if is_float and not is_fixed and (new := _replacement(op, node)):
            node.outputs[0].dtype = new.dtype = FLOAT
            op.replace(node, [new])


def _replacement(op: Emitter, node: ir.Node) -> ir.Value | None:
    x = node.inputs[0]
    options = node.attributes
    name = node.op_type + ("Tanh" if options.get_string("approximate") == "tanh" else "")
    if name in FUNCTIONS:
        return op.Elementwise(x, function=FUNCTIONS.index(name), _domain=DOMAIN)
    if name == "MatMul":
        a, b = (tuple(value.shape or ()) for value in node.inputs if value)
        fits = min(len(a), len(b)) >= 2 and b[:-2] in {(), a[:-2]}
        return op.BatchMatmul(*node.inputs, _domain=DOMAIN) if fits else None
    if name in {"ReduceSum", "ReduceMean"} and x and (axis := _one_axis(node)) is not None:
        total = summed(op, x, axis, keep=bool(options.get_int("keepdims", 1)))
        return total if name == "ReduceSum" else op.Div(total, float(size(x, axis)))
    return None


def _one_axis(reduction: ir.Node) -> int | None:
    axes = (*reduction.inputs, None)[1]
    while axes and (node := axes.producer()) and node.op_type in {"Cast", "Reshape"}:
        axes = node.inputs[0]
    return constant(axes)
