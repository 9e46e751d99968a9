"""Folding cheap nodes into the kernels beside them.

Between two nodes of a decode step, every thread but one waits and memory stands idle. A Llama
layer goes from 16 nodes to 6, and a Gemma 4 layer to 8.
"""

import onnx_ir as ir

from edgellm.bundle.manifest import TILE_ROWS, is_residual_name
from edgellm.exporters.onnx.nodes import (
    INPUTS,
    SCAN_COLUMNS,
    attribute,
    cache_head_size,
    find_input,
    get_input,
    our_nodes,
    set_attributes,
    set_inputs,
    size,
)
from edgellm.exporters.onnx.translate import DOMAIN


def fuse(graph: ir.Graph, coarse: bool, quantized: bool) -> None:
    """Leaves the folded nodes in the graph, unused, and the order to be sorted again.

    `coarse` lets INT8 matmuls take 8-bit activations, and `quantized` lets attention take 16-bit.
    """
    for node in our_nodes(graph, "Linear", "Experts"):
        _fold_norm(node)
    # Afterwards, so that no norm is folded away with a residual in it.
    for node in our_nodes(graph, "Linear"):
        set_attributes(node, coarse=int(coarse))
        if not _fold_router(node):
            _fold_epilogue(node)
    for node in our_nodes(graph, "RmsNorm", "Experts"):
        _fold_residual(node)
    for node in our_nodes(graph, "StoreKv"):
        _fold_rotary(node, "k")
        for name, offset in (("k", "key_offset"), ("v", "value_offset")):
            _fold_head_norm(node, name)
            _fold_columns(node, name, offset)
    for node in our_nodes(graph, "Attention"):
        set_attributes(node, quantized=int(quantized))
        _fold_rotary(node, "q")
        _fold_head_norm(node, "q")
        _fold_columns(node, "q", "query_offset")
    for node in our_nodes(graph, "FullAttention"):
        for name in ("query", "key", "value"):
            _fold_columns(node, name[0], f"{name}_offset")
    for node in our_nodes(graph, "CausalConv"):
        _fold_columns(node, "x", "x_offset")
    for node in our_nodes(graph, "SelectiveScan"):
        _fold_step_product(node)
        for name in SCAN_COLUMNS:
            if find_input(node, name):
                _fold_columns(node, name, f"{name}_offset")


def _is(node: ir.Node, op_type: str, domain: str = DOMAIN) -> bool:
    return (node.domain, node.op_type) == (domain, op_type)


def _only_reader(output: ir.Value, op_type: str, domain: str = DOMAIN) -> ir.Node | None:
    """The node of this type that alone reads `output`, unless `drift` looks that value up."""
    if len(output.uses()) != 1 or output.is_graph_output() or is_residual_name(output.name):
        return None
    (reader,) = output.consumers()
    return reader if _is(reader, op_type, domain) else None


def _partner(output: ir.Value, op_type: str) -> tuple[ir.Node, ir.Value] | None:
    """The stock Add or Mul that alone reads `output`, and its other operand."""
    if reader := _only_reader(output, op_type, ""):
        other = reader.inputs[0] if reader.inputs[1] is output else reader.inputs[1]
        return (reader, other) if other is not None else None
    return None


def _number(value: ir.Value) -> float | None:
    """A constant of the graph's own. Weights lie in their file, and are never read here."""
    tensor = ir.convenience.get_const_tensor(value) if value.producer() else None
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def _take_over(new: ir.Value, reader: ir.Node) -> None:
    """Make `new` stand for what `reader` gave."""
    assert reader.graph is not None
    old = reader.outputs[0]
    new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    reader.graph.remove(reader, safe=True)
    new.name = old.name


def _fold_norm(linear: ir.Node) -> None:
    norm = get_input(linear, "x").producer()
    if norm is None or not _is(norm, "RmsNorm"):
        return
    x, weight = get_input(norm, "x"), get_input(norm, "weight")
    if size(weight, 0) == size(x, 1):
        set_inputs(linear, x=x, norm=weight)
        set_attributes(linear, epsilon=norm.attributes["epsilon"].as_float())


def _fold_epilogue(linear: ir.Node) -> None:
    """Takes over what follows a matmul, in the order that the kernel applies it."""
    y = linear.outputs[0]
    if (gate := _only_reader(y, "Gate")) and size(gate.outputs[0], 1) % TILE_ROWS == 0:
        set_attributes(linear, gate=attribute(gate, "kind"))
        _take_over(y, gate)
    if activation := _only_reader(y, "Activation"):
        set_attributes(linear, activation=attribute(activation, "kind"))
        _take_over(y, activation)
    _fold_scale(linear, y)
    if (product := _partner(y, "Mul")) and product[1].shape == y.shape:
        _take_over(y, product[0])
        set_inputs(linear, factor=product[1])
        _fold_columns(linear, "factor", "factor_offset")

    norm = _only_reader(y, "RmsNorm")
    if norm and size(get_input(norm, "weight"), 0) == size(y, 1):
        set_inputs(linear, post_norm=get_input(norm, "weight"))
        set_attributes(linear, post_epsilon=attribute(norm, "epsilon"))
        _take_over(y, norm)
    _fold_residual(linear)
    if not find_input(linear, "post_norm"):
        _fold_layer_norm(linear)
    elif (product := _partner(y, "Mul")) and product[1].shape == ir.Shape([1]):
        _take_over(y, product[0])
        set_inputs(linear, post_scale=product[1])


def _fold_scale(node: ir.Node, output: ir.Value) -> None:
    product = _partner(output, "Mul")
    if product and (scale := _number(product[1])) is not None:
        set_attributes(node, scale=float(scale))
        _take_over(output, product[0])


def _fold_residual(node: ir.Node) -> None:
    output = node.outputs[0]
    if (add := _partner(output, "Add")) and add[1].shape == output.shape:
        _take_over(output, add[0])
        set_inputs(node, residual=add[1])


def _fold_layer_norm(linear: ir.Node) -> None:
    y = linear.outputs[0]
    norm = _only_reader(y, "LayerNormalization", "")
    if not norm or norm.inputs[0] is not y or any(extra.uses() for extra in norm.outputs[1:]):
        return
    weight, bias = (*norm.inputs[1:], None)[:2]
    if weight and weight.shape == ir.Shape([size(y, 1)]):
        set_inputs(linear, post_norm=weight, post_bias=bias)
        set_attributes(linear, centered=1, post_epsilon=attribute(norm, "epsilon"))
        _take_over(y, norm)


def _fold_router(linear: ir.Node) -> bool:
    """Puts one node in the place of a float matmul, a TopK, and a softmax before or after that."""
    scores, weight = linear.outputs[0], get_input(linear, "weight")
    before = _only_reader(scores, "Softmax", "")
    top = _only_reader(before.outputs[0] if before else scores, "TopK", "")
    if not top or weight.dtype != ir.DataType.FLOAT or find_input(linear, "bias"):
        return False
    after = None if before else _only_reader(top.outputs[0], "Softmax", "")
    softmax = before or after
    along_rows = all(n and n.attributes.get_int("axis", -1) in {1, -1} for n in (top, softmax))
    if not along_rows or not top.attributes.get_int("largest", 1):
        return False
    replaced = (top.outputs[1], (after or top).outputs[0])
    router = ir.node(
        "Router",
        [get_input(linear, "x"), weight, find_input(linear, "norm")],
        {"top": size(replaced[0], 1), "renormalize": int(not before), "scale": 1.0}
        | {"epsilon": attribute(linear, "epsilon")},
        domain=DOMAIN,
        outputs=[ir.Value(name=f"{v.name}.routed", type=v.type, shape=v.shape) for v in replaced],
    )
    top.append(router)
    ir.convenience.replace_all_uses_with(replaced, router.outputs)
    _fold_scale(router, router.outputs[1])
    return True


def _fold_step_product(scan: ir.Node) -> None:
    steps = find_input(scan, "steps")
    linear = steps and steps.producer()
    if not linear or not _is(linear, "Linear") or find_input(scan, "step_bias"):
        return
    extras = [find_input(linear, name) for name in INPUTS["Linear"][4:]]
    activated = attribute(linear, "gate") or attribute(linear, "activation")
    if any(extras) or activated or "scale" in linear.attributes:
        return
    x, weight, scales, bias = linear.inputs[:4]
    set_inputs(scan, steps=x, weight=weight, scales=scales, step_bias=bias)
    set_attributes(scan, rank=size(get_input(linear, "x"), 1))


def _fold_head_norm(node: ir.Node, name: str) -> None:
    norm = get_input(node, name).producer()
    if norm is None or not _is(norm, "RmsNorm") or find_input(norm, "residual"):
        return
    weight, epsilon = get_input(norm, "weight"), attribute(norm, "epsilon")
    # A key's norm and a value's share one attribute.
    agrees = node.attributes.get_float("epsilon", epsilon) == epsilon
    if agrees and size(weight, 0) == cache_head_size(get_input(node, "keys")):
        set_inputs(node, **{name: get_input(norm, "x"), f"{name}_norm": weight})
        set_attributes(node, epsilon=epsilon)


def _fold_rotary(node: ir.Node, name: str) -> None:
    rotary = get_input(node, name).producer()
    if rotary is None or not _is(rotary, "Rotary"):
        return
    if rotary.attributes["head_size"].as_int() == cache_head_size(get_input(node, "keys")):
        x, cos, sin = rotary.inputs
        set_inputs(node, **{name: x}, cos=cos, sin=sin)


def _fold_columns(node: ir.Node, name: str, offset: str) -> None:
    columns = get_input(node, name).producer()
    if columns is not None and _is(columns, "Columns"):
        set_attributes(node, **{offset: columns.attributes["start"].as_int()})
        set_inputs(node, **{name: get_input(columns, "x")})
