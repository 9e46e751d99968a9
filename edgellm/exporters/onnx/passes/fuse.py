"""Folding cheap nodes into the kernels beside them, as a list of rules.

Between two nodes of a decode step, every thread but one waits and memory stands idle. A Llama
layer goes from 16 nodes to 6, and a Gemma 4 layer to 8.
"""

from collections.abc import Callable

import onnx_ir as ir

from edgellm.bundle.formats import TILE_ROWS
from edgellm.bundle.graphs import is_residual_name
from edgellm.exporters.onnx.nodes import (
    DOMAIN,
    FLOAT,
    OpNode,
    as_op,
    cache_head_size,
    constant,
    our_nodes,
    size,
)


def fuse(graph: ir.Graph, coarse: bool, quantized: bool) -> None:
    """Leaves the folded nodes in the graph, unused, and the order to be sorted again.

    `coarse` lets INT8 matmuls take 8-bit activations, and `quantized` lets attention take 16-bit.
    """
    for node in our_nodes(graph, "Linear"):
        node.set(coarse=coarse)
    for node in our_nodes(graph, "Attention"):
        node.set(quantized=quantized)
    for rule, op_types in RULES:
        for node in our_nodes(graph, *op_types):
            rule(node)


def _only_reader(output: ir.Value, op_type: str, domain: str = "") -> ir.Node | None:
    """The node of this type that alone reads `output`, unless `drift` looks that value up."""
    if len(output.uses()) != 1 or output.is_graph_output() or is_residual_name(output.name):
        return None
    (reader,) = output.consumers()
    return reader if (reader.domain, reader.op_type) == (domain, op_type) else None


def _next_op(node: OpNode, op_type: str) -> OpNode | None:
    return as_op(_only_reader(node.y, op_type, DOMAIN))


def _other_operand(output: ir.Value, op_type: str) -> ir.Value | None:
    """Of the Add or Mul that alone reads `output`."""
    reader = _only_reader(output, op_type)
    return next(x for x in reader.inputs if x is not output) if reader else None


def _absorb_reader(output: ir.Value) -> None:
    """Removes the only reader of `output`, which then stands for that reader's result."""
    (reader,) = output.consumers()
    assert reader.graph is not None
    old = reader.outputs[0]
    output.shape = old.shape
    old.replace_all_uses_with(output, replace_graph_outputs=True)
    reader.graph.remove(reader, safe=True)
    output.name = old.name


def _fold_norm(node: OpNode) -> None:
    if (norm := as_op(node.x.producer(), "RmsNorm")) and size(norm.weight, 0) == size(norm.x, 1):
        node.set(x=norm.x, norm=norm.weight, epsilon=norm.epsilon)


def _fold_router(linear: OpNode) -> None:
    """Puts one node in the place of a float matmul, a TopK, and a softmax before or after that."""
    before = _only_reader(linear.y, "Softmax")
    top = _only_reader(before.outputs[0] if before else linear.y, "TopK")
    if not top or linear.weight.dtype != FLOAT or linear.bias:
        return
    after = None if before else _only_reader(top.outputs[0], "Softmax")
    softmax = before or after
    along_rows = all(n and n.attributes.get_int("axis", -1) in {1, -1} for n in (top, softmax))
    if not along_rows or not top.attributes.get_int("largest", 1):
        return
    replaced = (top.outputs[1], (after or top).outputs[0])
    outputs = [ir.Value(name=f"{v.name}.routed", type=v.type, shape=v.shape) for v in replaced]
    router = OpNode(ir.node("Router", [], {"scale": 1.0}, domain=DOMAIN, outputs=outputs))
    router.set(x=linear.x, weight=linear.weight, norm=linear.norm, epsilon=linear.epsilon)
    router.set(top=size(outputs[0], 1), renormalize=not before)
    top.append(router.raw)
    ir.convenience.replace_all_uses_with(replaced, outputs)


def _fold_gate(linear: OpNode) -> None:
    if (gate := _next_op(linear, "Gate")) and size(gate.y, 1) % TILE_ROWS == 0:
        linear.set(gate=gate.kind)
        _absorb_reader(linear.y)


def _fold_activation(linear: OpNode) -> None:
    if activation := _next_op(linear, "Activation"):
        linear.set(activation=activation.kind)
        _absorb_reader(linear.y)


def _fold_scale(node: OpNode) -> None:
    output = node.raw.outputs[-1]
    if (scale := constant(_other_operand(output, "Mul"))) is not None:
        node.set(scale=scale)
        _absorb_reader(output)


def _fold_factor(linear: OpNode) -> None:
    if (factor := _other_operand(linear.y, "Mul")) and factor.shape == linear.y.shape:
        _absorb_reader(linear.y)
        linear.set(factor=factor)


def _fold_post_norm(linear: OpNode) -> None:
    if (norm := _next_op(linear, "RmsNorm")) and size(norm.weight, 0) == size(linear.y, 1):
        linear.set(post_norm=norm.weight, post_epsilon=norm.epsilon)
        _absorb_reader(linear.y)


def _fold_residual(node: OpNode) -> None:
    if (residual := _other_operand(node.y, "Add")) and residual.shape == node.y.shape:
        _absorb_reader(node.y)
        node.set(residual=residual)


def _fold_post_scale(linear: OpNode) -> None:
    scale = _other_operand(linear.y, "Mul")
    if linear.post_norm and scale and scale.shape == ir.Shape([1]):
        _absorb_reader(linear.y)
        linear.set(post_scale=scale)


def _fold_layer_norm(linear: OpNode) -> None:
    norm = _only_reader(linear.y, "LayerNormalization")
    if linear.post_norm or not norm or any(extra.uses() for extra in norm.outputs[1:]):
        return
    x, weight, bias = (*norm.inputs, None)[:3]
    if x is linear.y and weight and weight.shape == ir.Shape([size(x, 1)]):
        epsilon = norm.attributes["epsilon"].value
        linear.set(post_norm=weight, post_bias=bias, post_epsilon=epsilon, centered=True)
        _absorb_reader(linear.y)


def _fold_rotary(node: OpNode) -> None:
    name = next(iter(node.schema.inputs))  # the queries, or the keys
    rotary = as_op(node[name].producer(), "Rotary")
    if rotary and rotary.head_size == cache_head_size(node.keys):
        node.set(**{name: rotary.x}, cos=rotary.cos, sin=rotary.sin)


def _fold_head_norms(node: OpNode) -> None:
    epsilon = None  # a key's norm and a value's share one attribute
    for name in node.schema.offsets:
        norm = as_op(node[name].producer(), "RmsNorm")
        by_head = norm and size(norm.weight, 0) == cache_head_size(node.keys)
        if norm and by_head and not norm.residual and epsilon in {None, norm.epsilon}:
            epsilon = norm.epsilon
            node.set(**{name: norm.x, f"{name}_norm": norm.weight}, epsilon=epsilon)


def _fold_step_matmul(scan: OpNode) -> None:
    linear = as_op(scan.steps and scan.steps.producer(), "Linear")
    if not linear or scan.step_bias:
        return
    unfused = linear.schema.defaults | {"coarse": linear.coarse}
    if all(linear[name] == unfused.get(name) for name in linear.schema.fused):
        scan.set(steps=linear.x, weight=linear.weight, scales=linear.scales, step_bias=linear.bias)
        scan.set(rank=size(linear.x, 1))


def _fold_columns(node: OpNode) -> None:
    for name, offset in node.schema.offsets.items():
        if columns := as_op(node[name] and node[name].producer(), "Columns"):
            node.set(**{name: columns.x, offset: columns.start})


# Each rule runs on every node of the types beside it (of all types, if none) before the next rule.
RULES: list[tuple[Callable[[OpNode], None], list[str]]] = [
    (_fold_norm, ["Linear", "Experts"]),  # first, while no norm has a residual in it
    (_fold_router, ["Linear"]),
    # What follows a matmul, in the order that the kernel applies it.
    (_fold_gate, ["Linear"]),
    (_fold_activation, ["Linear"]),
    (_fold_scale, ["Linear", "Router"]),
    (_fold_factor, ["Linear"]),
    (_fold_post_norm, ["Linear"]),
    (_fold_residual, ["Linear"]),
    (_fold_post_scale, ["Linear"]),
    (_fold_layer_norm, ["Linear"]),
    (_fold_residual, ["RmsNorm", "Experts"]),
    # What comes before an op, from the nearest back.
    (_fold_rotary, ["StoreKv", "Attention"]),
    (_fold_head_norms, ["StoreKv", "Attention"]),
    (_fold_step_matmul, ["SelectiveScan"]),
    (_fold_columns, []),
]
