"""The inputs of each `ai.edgellm` node by name, in the order that the kernels take them."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from edgellm.exporters.onnx.translate import DOMAIN
from edgellm.ops.cache_entries import head_size

Value = Any  # a value in a function body, or None for an absent input

_RELATIVE = ("buckets", "query_gains")
_POST_NORM = ("post_norm", "post_bias", "post_scale")
_STEP = ("slots", "positions", "cos", "sin")
_RECURRENCE = ("x", "state", "slots", "positions")
# The inputs that a scan can read where they lie, in the columns of a wider tensor.
SCAN_COLUMNS = ("x", "b", "c", "steps", "gate")

INPUTS = {
    "Linear": ("x", "weight", "scales", "bias", "norm", "residual", "factor", *_POST_NORM),
    "Router": ("x", "weight", "norm"),
    "Embedding": ("ids", "weight", "scales"),
    "RmsNorm": ("x", "weight", "residual"),
    "Columns": ("x",),
    "Gate": ("x",),
    "Activation": ("x",),
    "Elementwise": ("x",),
    "BatchMatmul": ("a", "b"),
    "Rotary": ("x", "cos", "sin"),
    "StoreKv": ("k", "v", "keys", "values", *_STEP, "k_norm", "v_norm"),
    "Attention": ("q", "keys", "values", *_STEP, *_RELATIVE, "q_norm"),
    "FullAttention": ("q", "k", "v", "starts", "spans", *_RELATIVE, "key_gains"),
    "Experts": (
        "x",
        "chosen",
        "shares",
        "up",
        "down",
        "up_scales",
        "down_scales",
        "norm",
        "residual",
    ),
    "CausalConv": (*_RECURRENCE, "taps", "bias"),
    "SelectiveScan": (
        *_RECURRENCE,
        "a",
        "b",
        "c",
        "steps",
        "step_bias",
        "skip",
        "gate",
        "weight",
        "scales",
    ),
    "ModalScan": (*_RECURRENCE, "system"),
    "RunningMax": _RECURRENCE,
    "Sinkhorn": ("x",),
    "Store": ("x", "cache", "slots", "positions"),
    "SparseAttention": ("q", "keys", "values", "slots", "firsts", "counts", "gains"),
    "TopCells": ("q", "weights", "keys", "slots", "counts"),
    "BucketMates": ("buckets", "slots", "positions", "lengths"),
    "ProjectedAttention": ("q", "k", "v", "key_shares", "value_shares", "starts"),
}


def our_nodes(graph: ir.Graph, *op_types: str) -> Iterator[ir.Node]:
    for node in list(graph):
        if node.domain == DOMAIN and node.op_type in (op_types or INPUTS):
            yield node


def find_input(node: ir.Node, name: str) -> ir.Value | None:
    index = INPUTS[node.op_type].index(name)
    return node.inputs[index] if index < len(node.inputs) else None


def get_input(node: ir.Node, name: str) -> ir.Value:
    value = find_input(node, name)
    assert value is not None, f"{node.op_type} needs {name}"
    return value


def set_inputs(node: ir.Node, **values: ir.Value | None) -> None:
    names = INPUTS[node.op_type]
    node.resize_inputs(len(names))
    for name, value in values.items():
        node.replace_input_with(names.index(name), value)


def set_attributes(node: ir.Node, **values: float) -> None:
    for name, value in values.items():
        node.attributes[name] = ir.convenience.convert_attribute(name, value)


def attribute(node: ir.Node, name: str) -> Any:
    return node.attributes[name].value


def size(value: ir.Value, axis: int) -> int:
    """A dimension that does not change from step to step."""
    assert value.shape is not None
    dimension = value.shape[axis]
    assert isinstance(dimension, int)
    return dimension


def cache_head_size(cache: ir.Value) -> int:
    return head_size(size(cache, 3), cache.dtype == ir.DataType.INT8)
