"""Reading and changing `ai.edgellm` nodes through the names in their schemas."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from edgellm.ops.cache_entries import head_size
from edgellm.ops.schema import SCHEMAS

DOMAIN = "ai.edgellm"
MICROSOFT = "com.microsoft"
FLOAT, HALF, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT64
Value = Any  # a value in a graph or a function, or None for an absent input


class OpNode:
    """`node.x` or `node["x"]` is an input, which is None if absent, or else an attribute."""

    def __init__(self, raw: ir.Node, inputs: Sequence[Value] | None = None) -> None:
        """Inside a function, its `inputs` stand in for the node's."""
        self.raw = raw
        self.schema = SCHEMAS[raw.op_type]
        self.y = raw.outputs[0]
        self._inputs = inputs

    def __getitem__(self, name: str) -> Any:
        if name in self.schema.inputs:
            given = zip(self.schema.inputs, self._inputs or self.raw.inputs, strict=False)
            return dict(given).get(name)
        stored = self.raw.attributes.get(name)
        return self.schema.defaults[name] if stored is None else stored.value

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def set(self, **values: Any) -> None:
        self.raw.resize_inputs(len(self.schema.inputs))
        for name, value in values.items():
            if kind := self.schema.attributes.get(name):
                self.raw.attributes[name] = ir.convenience.convert_attribute(name, kind(value))
            else:
                self.raw.replace_input_with([*self.schema.inputs].index(name), value)


def as_op(node: ir.Node | None, *op_types: str) -> OpNode | None:
    ours = node is not None and node.domain == DOMAIN and node.op_type in (op_types or SCHEMAS)
    return OpNode(node) if node is not None and ours else None


def our_nodes(graph: ir.Graph, *op_types: str) -> Iterator[OpNode]:
    return filter(None, (as_op(node, *op_types) for node in list(graph)))


def shaped(value: Value) -> Value:
    """A function's inputs have no shapes, so each refers to the operand that it was built for."""
    return value.meta.get("operand", value)


def size(value: Value, axis: int) -> int:
    """A dimension that does not change from step to step."""
    dimension = shaped(value).shape[axis]
    assert isinstance(dimension, int)
    return dimension


def cache_head_size(cache: Value) -> int:
    return head_size(shaped(cache))


def loop(
    op: Any,
    step: Callable[..., Any],
    carried: Sequence[Value],
    rows: Sequence[tuple[Value, ir.DataType]],
    results: Sequence[ir.DataType] = (),
) -> Any:
    """`step` maps the carried floats and one of each of `rows` to those floats and its results."""
    floats = [FLOAT] * len(carried)
    scanned, types = zip(*rows, strict=True)
    inputs = [ir.val(f"input_{i}", dtype) for i, dtype in enumerate([*floats, *types])]
    outputs = [ir.val(f"output_{i}", dtype) for i, dtype in enumerate([*floats, *results])]
    body = op.builder.subgraph(step, inputs, outputs)
    return op.Scan(*carried, *scanned, body=body, num_scan_inputs=len(rows), _outputs=len(outputs))


def constant(value: Value) -> Any:
    """A scalar that the graph itself holds. Weights lie in their file, and are never read here."""
    tensor = ir.convenience.get_const_tensor(value) if value and value.producer() else None
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None
