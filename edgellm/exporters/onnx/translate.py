"""Translating a capture to ONNX. Each of our ops stays one `ai.edgellm` node."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx.defs import OpSchema

from edgellm.exporters.onnx.nodes import DOMAIN
from edgellm.ops.schema import BY_OVERLOAD, Schema

# CUDA in ONNX Runtime 1.23 has no kernels for most of what opset 21 revised.
OPSET = 20

_ATTRIBUTE_TYPES = {int: OpSchema.AttrType.INT, float: OpSchema.AttrType.FLOAT}
_TENSOR_TYPES = ["tensor(float)", "tensor(float16)", "tensor(int8)", "tensor(int64)"]


def translate(
    program: torch.export.ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]
) -> ir.Model:
    with _quiet():
        translated = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            opset_version=OPSET,
            custom_translation_table={op: _node_maker(s) for op, s in BY_OVERLOAD.items()},
            optimize=False,
            verbose=False,
        )
    assert translated
    return translated.model


def _node_maker(schema: Schema) -> Callable[..., Any]:
    outputs = [f"y{index}" for index in range(len(schema.outputs))]
    optional = OpSchema.FormalParameterOption.Optional
    declared = OpSchema(
        schema.op_type,
        DOMAIN,
        1,
        inputs=[OpSchema.FormalParameter(key, key, param_option=optional) for key in schema.inputs],
        outputs=[OpSchema.FormalParameter(key, key) for key in outputs],
        type_constraints=[(key, _TENSOR_TYPES, "") for key in (*schema.inputs, *outputs)],
        attributes=[
            OpSchema.Attribute(k, _ATTRIBUTE_TYPES[t]) for k, t in schema.attributes.items()
        ],
    )
    # An Op, since the exporter would inline an onnxscript function.
    node = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), schema.op_type, declared)

    def make(*args: Any) -> Any:
        call = schema.bind(args)
        derived = {name: derive(call) for name, derive in schema.derived.items()}
        return node(**dict.fromkeys(schema.inputs) | schema.defaults | vars(call) | derived)

    return make


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of packages and versions that have no bearing on our graphs."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
