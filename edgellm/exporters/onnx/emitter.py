"""Adding stock nodes to a graph, each distinct one only once."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from edgellm.exporters.onnx.nodes import HALF, INT64

_RESULTS = dict.fromkeys(["Equal", "Less", "GreaterOrEqual"], ir.DataType.BOOL)
_RESULTS["Shape"] = INT64


class Emitter:
    """`op.Add(x, 1.0)` adds a node. Lists of integers are int64, and floats take the type of x."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._made: dict[Hashable, Any] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return partial(self._node, op_type)

    def as_type(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        """Casting back to float16 gives the value that was widened."""
        source = fp16_source(x)
        if source and dtype == HALF:
            return source
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        if name not in self._made:
            self._made[name] = ir.val(name, dtype, list(shape))
            self.graph.inputs.append(self._made[name])
        return self._made[name]

    def replace(self, node: ir.Node, results: list[ir.Value]) -> None:
        """Leaves the node in the graph, unused."""
        for old, result in zip(node.outputs, results, strict=True):
            new = self.as_type(result, old.dtype)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.shape, new.name, old.name = old.shape, old.name, f"replaced_{old.name}"

    def _constant(self, given: Any, like: Any) -> ir.Value:
        array = np.asarray(given)
        array = array.astype(like.dtype.numpy()) if array.dtype.kind == "f" else array
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            name = f"constant_{len(self._made)}"
            self._made[key] = ir.val(name, const_value=ir.tensor(array, name=name))
            self.graph.register_initializer(self._made[key])
        return self._made[key]

    def _node(
        self,
        op_type: str,
        *given: Any,
        _domain: str = "",
        _outputs: int = 1,
        **attributes: Any,
    ) -> Any:
        like = next(x for x in given if isinstance(x, ir.Value))
        inputs: list[Any] = [
            x if x is None or isinstance(x, ir.Value) else self._constant(x, like) for x in given
        ]
        key = (op_type, *inputs, repr(attributes))
        if key not in self._made:
            name = f"{op_type}_{len(self._made)}"
            dtype = attributes.get("to") or _RESULTS.get(op_type) or inputs[0].dtype
            outputs = [ir.val(f"{name}.{i}", dtype) for i in range(_outputs)]
            self.graph.append(
                ir.node(op_type, inputs, attributes, domain=_domain, outputs=outputs, name=name)
            )
            self._made[key] = outputs if _outputs > 1 else outputs[0]
        return self._made[key]


def fp16_source(x: ir.Value) -> ir.Value | None:
    node = x.producer()
    source = node.inputs[0] if node and node.op_type == "Cast" else None
    return source if source and source.dtype == HALF else None
