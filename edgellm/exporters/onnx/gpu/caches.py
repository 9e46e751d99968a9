"""Writing the KV cache with ScatterND, and the mask through which attention then reads all of it.

Neither needs a shape at run time, so both can be part of a CUDA graph.
"""

import numpy as np
import onnx_ir as ir

from edgellm.exporters.onnx.emitter import Emitter
from edgellm.exporters.onnx.fallbacks.full import shared_bias
from edgellm.exporters.onnx.nodes import FLOAT, HALF, INT64, OpNode, size


def as_cached(op: Emitter, node: OpNode, name: str, *shape: int) -> ir.Value:
    return op.Reshape(op.as_type(node[name], node.keys.dtype), list(shape))


def first_reader(store: OpNode) -> OpNode:
    return OpNode(store.y.consumers()[0])


def store_kv(op: Emitter, node: OpNode, index_each_value: bool = False) -> list[ir.Value]:
    heads, head_size = size(node.keys, 1), size(node.keys, 3)
    shape = (1, heads, 1, head_size) if index_each_value else (1, heads, 1)
    in_an_entry = np.moveaxis(np.indices(shape, np.int64), 0, -1)[0, :, 0]
    entries = op.input(f"places.{first_reader(node).window}", INT64, "tokens")
    entries = op.Reshape(entries, [-1, *[1] * in_an_entry.ndim])
    indices = op.Add(op.Mul(entries, [0, 0, 1, 0][: len(shape)]), in_an_entry)
    return [
        op.ScatterND(cache, indices, as_cached(op, node, name, -1, heads, head_size))
        for cache, name in ((node.keys, "k"), (node.values, "v"))
    ]


def attention_mask(op: Emitter, node: OpNode, group: int, dtype: ir.DataType) -> ir.Value:
    """The `group` query heads that share a KV head go in as further tokens."""
    positions = op.Reshape(op.as_type(node.positions, FLOAT), [-1, 1])
    queries = op.Reshape(op.Add(positions, np.zeros(group)), [1, 1, -1, 1])
    held = op.input(f"held.{node.window}", FLOAT, f"cells_{node.window or 'all'}")
    # Negative for an entry that is in the future, or out of the window.
    margin = ages = op.Sub(queries, held)
    if node.window:
        margin = op.Min(margin, op.Add(op.Neg(margin), float(node.window - 1)))
    # Finite, since a fused softmax may meet a run of entries that are all masked.
    mask = op.Mul(op.Clip(margin, -1.0, 0.0), 6e4 if dtype == HALF else 1e30)
    if node.buckets:
        assert group == 1, "a relative position bias needs a KV head for each head"
        mask = op.Add(mask, shared_bias(op, node, op.as_type(op.Squeeze(ages, [0, 1]), INT64)))
    return op.as_type(mask, dtype)
