"""Running one `ai.edgellm` node by itself."""

import os
from pathlib import Path
from unittest import mock

import onnx_ir as ir
import onnxruntime
import pytest
import torch

from edgellm.bundle.formats import FORMATS
from edgellm.exporters.onnx.functions import attach_functions
from edgellm.exporters.onnx.nodes import DOMAIN
from edgellm.ops.schema import SCHEMAS, Indices
from edgellm.quant.blocks import round_to_nearest
from edgellm.quant.tiles import to_tiles
from edgellm.runtime.backends.libraries import kernel_library, kernel_sets
from edgellm.runtime.backends.onnx.session import session_options
from tests.kernels.foreign import run_node

SETS = ("avx512", "avxvnni", "avx2", "i8mm", "neon", "portable")
every_set = pytest.mark.parametrize("form", SETS)


def every_form(*more):
    return pytest.mark.parametrize("form", [*SETS, pytest.param("0", id="fallbacks"), *more])


def node_model(op_type, attributes, inputs, declared=None):
    """A graph of one node, the name of its op, and its inputs as arrays."""
    arrays = {name: t.contiguous().numpy().copy() for name, t in inputs.items() if t is not None}
    shapes = {name: t for name, t in (declared or inputs).items() if t is not None}
    values = {
        name: ir.val(name, ir.tensor(arrays[name]).dtype, list(t.shape))
        for name, t in shapes.items()
    }
    schema = SCHEMAS[op_type]
    types = [ir.DataType.INT64 if kind is Indices else ir.DataType.FLOAT for kind in schema.outputs]
    for name, index in schema.state.items():
        types[index] = values[name].dtype
    outputs = [ir.val(f"y{index}", dtype) for index, dtype in enumerate(types)]
    ordered = [values.get(name) for name in schema.inputs]
    node = ir.node(op_type, ordered, attributes, domain=DOMAIN, outputs=outputs)
    model = ir.Model(
        ir.Graph(list(values.values()), outputs, nodes=[node], name="op"), ir_version=10
    )
    attach_functions(model)
    if declared:
        for value in values.values():
            value.shape = None
    return ir.to_proto(model).SerializeToString(), node.op_type, arrays


def run_op(kernels, op_type, attributes, *, declared=None, emulated=False, **inputs):
    """`declared` inputs shape the graph, so that `inputs` may break what it expects."""
    model, name, arrays = node_model(op_type, attributes, inputs, declared)
    kernels = "0" if op_type == "Rotary" else kernels  # it has only a fallback
    if kernels not in {"0", "1", *kernel_sets()} or emulated:
        given = [arrays.get(key) for key in SCHEMAS[op_type].inputs]
        return _tensors(run_node(kernels, name, attributes, given))
    with mock.patch.dict(os.environ, EDGELLM_KERNELS=kernels):
        library = kernel_library()
        assert library or kernels == "0", "the kernel library is not built"
        if library and "SANITIZED_KERNELS" in os.environ:
            library = Path(os.environ["SANITIZED_KERNELS"])
        options = session_options([name], library, threads=2)
        options.enable_cpu_mem_arena = False  # so that AddressSanitizer sees each buffer's end
        session = onnxruntime.InferenceSession(model, options)
    return _tensors(session.run(None, arrays))


def _tensors(arrays):
    results = [torch.from_numpy(array) for array in arrays]
    return results if len(results) > 1 else results[0]


def stored(weight, precision):
    """A weight's inputs to a node, and the values that they stand for."""
    if FORMATS[precision].quantized:
        blocks = round_to_nearest(weight, FORMATS[precision])
        codes, scales = to_tiles(blocks)
        return {"weight": codes, "scales": scales}, blocks.values(weight.shape[1])
    weight = weight.half() if precision == "fp16" else weight
    return {"weight": weight}, weight.float()


def stored_experts(name, weight, precision):
    given, values = stored(weight, precision)
    return {name: given["weight"], f"{name}_scales": given.get("scales")}, values
