"""Storing each op's body in the model, so that the file runs without our kernels."""

from collections import Counter
from collections.abc import Hashable

import onnx_ir as ir
import onnxscript

from edgellm.exporters.onnx.fallbacks import FALLBACKS
from edgellm.exporters.onnx.nodes import INPUTS, find_input, get_input, our_nodes
from edgellm.exporters.onnx.translate import DOMAIN, OPSET

_OPSETS = {"": OPSET, "com.microsoft": 1}
# These ops have a kernel for each type of this input.
_TYPED_BY = {"StoreKv": "keys", "Experts": "up"}
_TYPE_NAMES: dict[ir.DataType | None, str] = {
    ir.DataType.FLOAT: "",
    ir.DataType.FLOAT16: "Half",
    ir.DataType.INT8: "Int8",
    ir.DataType.UINT8: "Packed",
}


def attach_functions(model: ir.Model) -> None:
    """Each form of an op gets a name of its own: ONNX Runtime 1.23 ignores overloads."""
    names: dict[Hashable, str] = {}
    counts: Counter[str] = Counter()
    for node in our_nodes(model.graph):
        form = _form(node)
        if form not in names:
            kernel = _kernel_name(node)
            names[form] = f"{kernel}_{counts[kernel]}"
            counts[kernel] += 1
            function = _function(node, names[form])
            model.functions[function.identifier()] = function
        node.op_type = names[form]
    model.opset_imports.update(_OPSETS | {DOMAIN: 1})


def _kernel_name(node: ir.Node) -> str:
    typed_by = _TYPED_BY.get(node.op_type)
    return node.op_type + (_TYPE_NAMES[get_input(node, typed_by).dtype] if typed_by else "")


def _form(node: ir.Node) -> Hashable:
    """All that a body may depend on."""
    inputs = tuple(
        value and (value.dtype, tuple(d if isinstance(d, int) else None for d in value.shape or ()))
        for value in node.inputs
    )
    return node.op_type, inputs, tuple(sorted((a.name, a.value) for a in node.attributes.values()))


def _function(node: ir.Node, name: str) -> ir.Function:
    given = {key: find_input(node, key) for key in INPUTS[node.op_type]}
    function = onnxscript.build_function(
        lambda op, *inputs: FALLBACKS[node.op_type](op, node, *inputs),
        [value and ir.Value(name=key, type=value.type) for key, value in given.items()],
        domain=DOMAIN,
        name=name,
        attributes=[ir.Attr(a.name, a.type, None) for a in node.attributes.values()],
        opset_imports=dict(_OPSETS),
    )
    # A loop's body numbers its values from zero again, which would hide those around it.
    for loop in function.subgraphs():
        for value in (value for inner in loop for value in inner.outputs):
            value.name = f"loop_{value.name}"
    return function
