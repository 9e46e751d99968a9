"""Replacing each of our nodes with ONNX Runtime's operators, where some fit."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import onnx_ir as ir

from edgellm.bundle.manifest import Provider
from edgellm.exporters.capture import PARAMETER_PREFIX
from edgellm.exporters.onnx.emitter import Emitter
from edgellm.exporters.onnx.fallbacks.full import full_attention
from edgellm.exporters.onnx.gpu import webgpu
from edgellm.exporters.onnx.gpu.attention import Caches
from edgellm.exporters.onnx.gpu.dense import Dense
from edgellm.exporters.onnx.nodes import get_input, our_nodes

Lowerings = dict[str, Callable[[ir.Node], Any]]  # None keeps the node


def lower_for_gpu(
    graph: ir.Graph, provider: Provider, narrow: Collection[str], stock_experts: Collection[str]
) -> None:
    """Leaves the replaced nodes in the graph, unused, and the order to be sorted again.

    `narrow` names the weights whose products run in float16.
    """
    op = Emitter(graph)
    # With any other count of rows, CUDA unpacks the whole matrix for each token.
    row_multiple = 8 if provider == "cuda" else 1
    dense = Dense(op, {PARAMETER_PREFIX + name for name in narrow}, row_multiple=row_multiple)
    caches = Caches(op, provider)

    def attention(node: ir.Node) -> ir.Value:
        if not (store := caches.writer_of(node)):
            return caches.attend(node)
        y, *cache = caches.store_and_attend(store, node)
        op.replace(store, cache)
        return y

    def experts(node: ir.Node) -> ir.Value | None:
        name = str(get_input(node, "up").name).removeprefix(PARAMETER_PREFIX)
        return webgpu.experts(op, node) if name in stock_experts else None

    lowerings = dense_lowerings(dense) | {
        "FullAttention": lambda node: full_attention(op, node, *node.inputs),
        "StoreKv": caches.store_kv,
        "Attention": attention,
        "Experts": experts,
    }
    if provider == "webgpu":
        lowerings["CausalConv"] = partial(webgpu.causal_conv, op)
        lowerings["SelectiveScan"] = partial(webgpu.selective_scan, op)
    replace_nodes(op, lowerings)


def dense_lowerings(dense: Dense) -> Lowerings:
    return {
        "Linear": dense.linear,
        "RmsNorm": dense.rms_norm,
        "Columns": dense.columns,
        "Gate": dense.gate,
        "Activation": dense.gate,
        "Rotary": dense.rotary,
    }


def replace_nodes(op: Emitter, lowerings: Lowerings) -> None:
    for node in our_nodes(op.graph, *lowerings):
        if results := lowerings[node.op_type](node):
            op.replace(node, results if isinstance(results, list) else [results])
