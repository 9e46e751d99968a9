"""Folding cheap nodes into the kernels beside them.

Between two nodes of a decode step, every thread but one waits and memory stands idle. A Llama
layer goes from 16 nodes to 6.
"""

import onnx_ir as ir

from edgellm.bundle.manifest import TILE_ROWS
from edgellm.exporters.onnx.nodes import (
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


def fuse(graph: ir.Graph, coarse: bool) -> None:
    """Leaves the folded nodes in the graph, unused, and the order to be sorted again."""
    for node in our_nodes(graph, "Linear"):
        set_attributes(node, coarse=int(coarse))
        _fold_norm(node)
        _fold_gate(node)
        _fold_activation(node)
    for node in our_nodes(graph, "Experts"):
        _fold_norm(node)
    # Afterwards, so that no norm is folded away with a residual in it.
    for node in our_nodes(graph, "Linear", "RmsNorm", "Experts"):
        _fold_residual(node)
    for node in our_nodes(graph, "StoreKv"):
        _fold_rotary(node, "k")
        _fold_columns(node, "k", "key_offset")
        _fold_columns(node, "v", "value_offset")
    for node in our_nodes(graph, "Attention"):
        _fold_rotary(node, "q")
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


def _only_reader(node: ir.Node) -> ir.Node | None:
    output = node.outputs[0]
    return (
        output.consumers()[0] if len(output.uses()) == 1 and not output.is_graph_output() else None
    )


def _take_over(node: ir.Node, reader: ir.Node) -> None:
    """Make `node` the source of what `reader` gave."""
    assert reader.graph is not None
    old, new = reader.outputs[0], node.outputs[0]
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


def _fold_gate(linear: ir.Node) -> None:
    gate = _only_reader(linear)
    if gate is not None and _is(gate, "Gate") and size(gate.outputs[0], 1) % TILE_ROWS == 0:
        set_attributes(linear, gate=gate.attributes["kind"].as_int())
        _take_over(linear, gate)


def _fold_activation(linear: ir.Node) -> None:
    if (reader := _only_reader(linear)) and _is(reader, "Activation"):
        set_attributes(linear, activation=attribute(reader, "kind"))
        _take_over(linear, reader)


def _fold_residual(node: ir.Node) -> None:
    add, output = _only_reader(node), node.outputs[0]
    if add is None or not _is(add, "Add", ""):
        return
    other = add.inputs[0] if add.inputs[1] is output else add.inputs[1]
    if other is not None and other.shape == output.shape:
        _take_over(node, add)
        set_inputs(node, residual=other)


def _fold_step_product(scan: ir.Node) -> None:
    steps = find_input(scan, "steps")
    linear = steps and steps.producer()
    if (
        not linear
        or not _is(linear, "Linear")
        or attribute(linear, "gate")
        or attribute(linear, "activation")
    ):
        return
    if (
        find_input(linear, "norm")
        or find_input(linear, "residual")
        or find_input(scan, "step_bias")
    ):
        return
    x, weight, scales, bias = linear.inputs[:4]
    set_inputs(scan, steps=x, weight=weight, scales=scales, step_bias=bias)
    set_attributes(scan, rank=size(get_input(linear, "x"), 1))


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
