"""Running one `ai.edgellm` node by itself."""

import functools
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
from edgellm.exporters.onnx.translate import OPSET
from edgellm.ops.schema import SCHEMAS, Indices
from edgellm.quant.blocks import round_to_nearest
from edgellm.quant.tiles import to_tiles
from edgellm.runtime.backends.libraries import kernel_library, kernel_sets
from edgellm.runtime.backends.onnx.session import session_options
from tests.kernels.foreign import run_node, runner_for

SETS = ("avx512", "avxvnni", "avx2", "i8mm", "neon", "portable")
every_set = pytest.mark.parametrize("form", SETS)


def every_form(*more):
    return pytest.mark.parametrize("form", [*SETS, pytest.param("0", id="fallbacks"), *more])


def prepare(form):
    """Skips, or builds what the form needs."""
    if _is_foreign(form):
        runner_for(form)


def _is_foreign(form):
    return form not in {"0", "1", *kernel_sets()}


def _arrays(inputs):
    return {name: t.contiguous().numpy().copy() for name, t in inputs.items() if t is not None}


def _graph(op_type, attributes, values):
    schema = SCHEMAS[op_type]
    types = [ir.DataType.INT64 if kind is Indices else ir.DataType.FLOAT for kind in schema.outputs]
    for name, index in schema.state.items():
        types[index] = values[name].dtype
    outputs = [ir.val(f"y{index}", dtype) for index, dtype in enumerate(types)]
    ordered = [values.get(name) for name in schema.inputs]
    node = ir.node(op_type, ordered, attributes, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(list(values.values()), outputs, nodes=[node], name="op")
    return ir.Model(graph, ir_version=10), node


def node_model(op_type, attributes, inputs):
    """A graph of one node with its fallback, the name of its op, and its inputs as arrays."""
    arrays = _arrays(inputs)
    values = {name: ir.val(name, ir.tensor(x).dtype, list(x.shape)) for name, x in arrays.items()}
    model, node = _graph(op_type, attributes, values)
    attach_functions(model)
    return ir.to_proto(model).SerializeToString(), node.op_type, arrays


def _session(form, model, name):
    with mock.patch.dict(os.environ, EDGELLM_KERNELS=form):
        library = kernel_library()
        assert library or form == "0", "the kernel library is not built"
        if library and "SANITIZED_KERNELS" in os.environ:
            library = Path(os.environ["SANITIZED_KERNELS"])
        options = session_options([name], library, threads=2)
        options.enable_cpu_mem_arena = False  # so that AddressSanitizer sees each buffer's end
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(model, options)


@functools.lru_cache(maxsize=4)
def _kernel_session(form, op_type, name, attributes, dtypes):
    """It has no fallback and no shapes, so only the kernel can run it or refuse it."""
    values = {key: ir.val(key, ir.DataType.from_numpy(dtype)) for key, dtype in dtypes}
    model, node = _graph(op_type, dict(attributes), values)
    node.op_type = name
    model.opset_imports.update({"": OPSET, DOMAIN: 1})
    return _session(form, ir.to_proto(model).SerializeToString(), name)


def run_op(form, op_type, attributes, *, emulated=False, **inputs):
    if form == "0":
        model, name, arrays = node_model(op_type, attributes, inputs)
        return _tensors(_session(form, model, name).run(None, arrays))
    schema = SCHEMAS[op_type]
    arrays = _arrays(inputs)
    name = schema.kernels[schema.typed_by and arrays[schema.typed_by].dtype.name] + "_0"
    if emulated or _is_foreign(form):
        return _tensors(run_node(form, name, attributes, [*map(arrays.get, schema.inputs)]))
    dtypes = tuple((key, array.dtype) for key, array in arrays.items())
    session = _kernel_session(form, op_type, name, tuple(attributes.items()), dtypes)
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
