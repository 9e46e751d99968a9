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

from edgellm.ops.registry import DEFINITIONS

DOMAIN = "ai.edgellm"
# CUDA in ONNX Runtime 1.23 has no kernels for most of what opset 21 revised.
OPSET = 20

_ATTRIBUTE_TYPES = {"int": OpSchema.AttrType.INT, "float": OpSchema.AttrType.FLOAT}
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
            custom_translation_table={op: _node_maker(op) for op in DEFINITIONS},
            optimize=False,
            verbose=False,
        )
    assert translated
    return translated.model


def _node_maker(op: Any) -> Callable[..., Any]:
    """`edgellm::rms_norm` becomes RmsNorm, with tensors as inputs and numbers as attributes."""
    name = op.__name__.removesuffix(".default").title().replace("_", "")
    arguments = {argument.name: str(argument.type) for argument in op._schema.arguments}
    inputs = [key for key, kind in arguments.items() if kind not in _ATTRIBUTE_TYPES]
    outputs = [f"y{index}" for index in range(len(op._schema.returns))]
    optional = OpSchema.FormalParameterOption.Optional
    schema = OpSchema(
        name,
        DOMAIN,
        1,
        inputs=[OpSchema.FormalParameter(key, key, param_option=optional) for key in inputs],
        outputs=[OpSchema.FormalParameter(key, key) for key in outputs],
        type_constraints=[(key, _TENSOR_TYPES, "") for key in inputs + outputs],
        attributes=[
            OpSchema.Attribute(key, _ATTRIBUTE_TYPES[kind])
            for key, kind in arguments.items()
            if kind in _ATTRIBUTE_TYPES
        ],
    )
    # An Op, since the exporter would inline an onnxscript function.
    node = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), name, schema)

    def make(*values: Any) -> Any:
        return node(**dict(zip(arguments, values, strict=False)))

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
