"""The steps from a capture to the graph that a bundle stores."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from edgellm.bundle.manifest import StoredTensor
from edgellm.exporters.capture import Capture
from edgellm.exporters.onnx.functions import attach_functions
from edgellm.exporters.onnx.passes.lower import attach_weights, fix_reshapes, name_taps
from edgellm.exporters.onnx.translate import translate

_IR_VERSION = 10


def translated_step(captured: Capture) -> ir.Model:
    model = translate(captured.program, captured.inputs, captured.outputs)
    name_taps(model.graph)
    fix_reshapes(model.graph)
    return model


def lowered(
    step: ir.Model,
    plan: dict[str, StoredTensor],
    host_tables: Sequence[str],
    lower: Callable[[ir.Graph], None],
) -> ir.Model:
    """`lower` rewrites the graph for its target."""
    model = step.clone()
    attach_weights(model.graph, plan, host_tables)
    lower(model.graph)
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    attach_functions(model)
    # Torch's notes hold stack traces, with paths of the machine that exported.
    common.ClearMetadataAndDocStringPass()(model)
    model.ir_version, model.producer_name, model.producer_version = _IR_VERSION, "edgellm", None
    return model
