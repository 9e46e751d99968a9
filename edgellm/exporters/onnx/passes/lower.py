"""Naming the residual stream, simplifying reshapes, and pointing weights at the weights file."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgellm.bundle.formats import FORMATS
from edgellm.bundle.graphs import STEP_INPUTS, is_residual_name, residual_name, rows_input
from edgellm.bundle.manifest import WEIGHTS, StoredTensor
from edgellm.exporters.capture import PARAMETER_PREFIX
from edgellm.exporters.onnx.nodes import OpNode, our_nodes
from edgellm.ops.schema import scales_of


def name_taps(graph: ir.Graph) -> None:
    """A tap leaves only its name, on the value that it marked."""
    for tap in our_nodes(graph, "Tap"):
        name = residual_name(tap.index)
        marked = tap.x
        named = is_residual_name(marked.name)  # a value has only one name
        if named or tap.y.is_graph_output():
            tap.raw.domain, tap.raw.op_type = "", "Identity"
            tap.raw.attributes.clear()
        else:
            tap.y.replace_all_uses_with(marked)
            graph.remove(tap.raw, safe=True)
        (tap.y if named else marked).name = name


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
            _rows_as_inputs(graph, value, name)
            if not value.uses():
                continue
        entry = FORMATS[stored.format]
        dtype = ir.DataType.from_numpy(np.dtype(entry.dtype))
        if stored.scales_offset is None:
            _point_at(value, stored.offset, dtype, stored.shape)
            continue
        codes_shape, scales_shape = entry.shapes(stored.shape, stored.layout)
        scales = ir.Value(name=f"{value.name}.scales")
        _point_at(value, stored.offset, ir.DataType.UINT8, codes_shape)
        _point_at(scales, stored.scales_offset, dtype, scales_shape)
        graph.register_initializer(scales)
        for user, index in list(value.uses()):
            node = OpNode(user)
            node.set(**{scales_of([*node.schema.inputs][index]): scales})


def _rows_as_inputs(graph: ir.Graph, table: ir.Value, name: str) -> None:
    """Turn the lookups in a host table into inputs."""
    for lookup in (node for node in table.consumers() if node.op_type == "Embedding"):
        key = OpNode(lookup).ids.name
        old = lookup.outputs[0]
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
