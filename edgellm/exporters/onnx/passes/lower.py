"""Giving each node its kernel's signature, and pointing its weights at the weights file."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from edgellm.bundle.manifest import (
    STEP_INPUTS,
    WEIGHTS,
    StoredTensor,
    is_residual_name,
    residual_name,
    rows_input,
)
from edgellm.exporters.capture import PARAMETER_PREFIX
from edgellm.exporters.onnx.nodes import (
    INPUTS,
    SCAN_COLUMNS,
    attribute,
    cache_head_size,
    get_input,
    our_nodes,
    set_attributes,
    set_inputs,
    size,
)
from edgellm.quant.weights_file import stored_shapes

_FLOATS = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16}


def complete_signatures(graph: ir.Graph) -> None:
    for node in our_nodes(graph, "Linear"):
        set_inputs(node, scales=None, bias=node.inputs[2] if len(node.inputs) > 2 else None)
        set_attributes(
            node, outputs=size(get_input(node, "weight"), 0), gate=0, activation=0, epsilon=0.0
        )
    for node in our_nodes(graph, "Embedding"):
        table = get_input(node, "weight")
        set_attributes(node, rows=size(table, 0), width=size(table, 1))
    for node in our_nodes(graph, "StoreKv"):
        set_attributes(node, key_offset=0, value_offset=0)
    for node in our_nodes(graph, "Attention"):
        heads = size(get_input(node, "q"), 1) // cache_head_size(get_input(node, "keys"))
        set_attributes(node, heads=heads, query_offset=0)
        buckets, gains = (*node.inputs[5:], None, None)[:2]
        set_inputs(node, cos=None, sin=None, buckets=buckets, query_gains=gains)
    for node in our_nodes(graph, "FullAttention"):
        set_inputs(node)
        head_size = size(get_input(node, "q"), 1) // attribute(node, "heads")
        set_attributes(node, head_size=head_size, query_offset=0, key_offset=0, value_offset=0)
    for node in our_nodes(graph, "SparseAttention"):
        set_inputs(node)
    for node in our_nodes(graph, "Experts"):
        set_attributes(node, inner=size(get_input(node, "down"), 1), epsilon=0.0)
    for node in our_nodes(graph, "CausalConv"):
        set_attributes(node, x_offset=0)
    for node in our_nodes(graph, "SelectiveScan"):
        groups = size(get_input(node, "b"), 1) // size(get_input(node, "state"), 2)
        set_attributes(
            node, groups=groups, rank=0, **{f"{name}_offset": 0 for name in SCAN_COLUMNS}
        )


def name_taps(graph: ir.Graph) -> None:
    """A tap leaves only its name, on the value that it marked."""
    for node in our_nodes(graph, "Tap"):
        (marked,), result = node.inputs, node.outputs[0]
        assert marked is not None
        name = residual_name(attribute(node, "index"))
        if is_residual_name(marked.name):  # a value has only one name
            node.domain, node.op_type, result.name = "", "Identity", name
        elif result.is_graph_output():
            node.domain, node.op_type, marked.name = "", "Identity", name
        else:
            result.replace_all_uses_with(marked)
            graph.remove(node, safe=True)
            marked.name = name
        node.attributes.clear()


def fix_reshapes(graph: ir.Graph) -> None:
    """Torch works out each shape from the count of tokens, where -1 would do."""
    for index, node in enumerate(graph):
        sizes = [d if isinstance(d, int) else -1 for d in node.outputs[0].shape or ()]
        if node.op_type == "Reshape" and sizes.count(-1) == 1:
            shape = ir.val(f"shape_{index}", const_value=ir.tensor(sizes, ir.DataType.INT64))
            graph.register_initializer(shape)
            node.replace_input_with(1, shape)


def attach_weights(
    graph: ir.Graph, plan: dict[str, StoredTensor], host_tables: Sequence[str]
) -> None:
    for name, stored in plan.items():
        value = graph.initializers.get(PARAMETER_PREFIX + name)
        if value is None:  # it belongs to the bundle's other graph
            continue
        if name in host_tables:
            _feed_rows(graph, value, name)
            if not value.uses():
                continue
        if stored.scales_offset is None:
            _point_at(value, stored.offset, _FLOATS[stored.format], stored.shape)
            continue
        codes_shape, scales_shape = stored_shapes(stored)
        scales = ir.Value(name=f"{value.name}.scales")
        _point_at(value, stored.offset, ir.DataType.UINT8, codes_shape)
        _point_at(scales, stored.scales_offset, ir.DataType.FLOAT16, scales_shape)
        graph.register_initializer(scales)
        for node, index in list(value.uses()):
            role = INPUTS[node.op_type][index]
            set_inputs(node, **{"scales" if role == "weight" else f"{role}_scales": scales})


def _feed_rows(graph: ir.Graph, table: ir.Value, name: str) -> None:
    """Turn the lookups in a host table into inputs."""
    for lookup in (node for node in table.consumers() if node.op_type == "Embedding"):
        key, old = str(get_input(lookup, "ids").name), lookup.outputs[0]
        assert key in STEP_INPUTS, "the runtime reads rows only for the step's own inputs"
        rows = ir.Value(name=rows_input(name, key), type=old.type, shape=old.shape)
        graph.inputs.append(rows)
        # Through a node, so that a tap keeps its name.
        copy = ir.node("Identity", [rows], outputs=[ir.Value(type=old.type, shape=old.shape)])
        old.replace_all_uses_with(copy.outputs[0])
        graph.insert_before(lookup, copy)
        graph.remove(lookup, safe=True)
        copy.outputs[0].name = old.name


def _point_at(value: ir.Value, offset: int, dtype: ir.DataType, shape: tuple[int, ...]) -> None:
    length = math.prod(shape) * dtype.bitwidth // 8
    value.type, value.shape = ir.TensorType(dtype), ir.Shape(shape)
    value.const_value = ir.ExternalTensor(
        WEIGHTS, offset, length, dtype, shape=ir.Shape(shape), name=str(value.name)
    )
