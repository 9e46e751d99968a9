"""Storing each op's fallback as an ONNX function, so that the file runs without our kernels."""

from collections import Counter
from collections.abc import Hashable

import onnx_ir as ir
import onnxscript

from edgellm.exporters.onnx.fallbacks import FALLBACKS
from edgellm.exporters.onnx.nodes import DOMAIN, MICROSOFT, OpNode, our_nodes
from edgellm.exporters.onnx.translate import OPSET

_OPSETS = {"": OPSET, MICROSOFT: 1}


def attach_functions(model: ir.Model) -> None:
    """Each form of an op gets a name of its own: ONNX Runtime 1.23 ignores overloads."""
    names: dict[Hashable, str] = {}
    counts: Counter[str] = Counter()
    for node in our_nodes(model.graph):
        form = _form(node.raw)
        if form not in names:
            typed_by = node.schema.typed_by
            kernel = node.schema.kernels[typed_by and node[typed_by].dtype.numpy().name]
            names[form] = f"{kernel}_{counts[kernel]}"
            counts[kernel] += 1
            function = _function(node, names[form])
            model.functions[function.identifier()] = function
        node.raw.op_type = names[form]
    model.opset_imports.update(_OPSETS | {DOMAIN: 1})


def _form(node: ir.Node) -> Hashable:
    """All that a fallback may depend on."""
    inputs = tuple(
        value and (value.dtype, tuple(d if isinstance(d, int) else None for d in value.shape or ()))
        for value in node.inputs
    )
    return node.op_type, inputs, tuple(sorted((a.name, a.value) for a in node.attributes.values()))


def _function(node: OpNode, name: str) -> ir.Function:
    inputs = {key: node[key] and ir.val(key, type=node[key].type) for key in node.schema.inputs}
    for key in filter(inputs.get, inputs):
        inputs[key].meta["operand"] = node[key]
    fallback = FALLBACKS.ops[node.schema.name].function
    function = onnxscript.build_function(
        lambda op, *given: fallback(op, OpNode(node.raw, given)),
        list(inputs.values()),
        domain=DOMAIN,
        name=name,
        attributes=[ir.Attr(a.name, a.type, None) for a in node.raw.attributes.values()],
        opset_imports=dict(_OPSETS),
    )
    # A loop's body numbers its values from zero again, which would hide those around it.
    for loop in function.subgraphs():
        for value in (value for inner in loop for value in inner.outputs):
            value.name = f"loop_{value.name}"
    return function
