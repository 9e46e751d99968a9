"""The lowerings for CUDA.

GroupQueryAttention writes and reads a cache at once. In ONNX Runtime 1.23 it has no ring buffer, no
float32, and no way to read without writing, so other layers use ScatterND and MultiHeadAttention.
"""

import onnx_ir as ir

from edgellm.exporters.onnx.emitter import Emitter
from edgellm.exporters.onnx.gpu.caches import as_cached, attention_mask, first_reader, store_kv
from edgellm.exporters.onnx.gpu.stock import STOCK
from edgellm.exporters.onnx.nodes import HALF, MICROSOFT, OpNode, as_op, size
from edgellm.ops.lowerings import Lowering, Lowerings

FLASH_HEAD_SIZES = range(8, 257, 8)


def _store_kv(op: Emitter, node: OpNode) -> list[ir.Value] | None:
    """None leaves the node for its first reader to take in."""
    reader = first_reader(node)
    fits_flash = node.keys.dtype == HALF and size(node.keys, 3) in FLASH_HEAD_SIZES
    if fits_flash and not reader.window and not reader.buckets:
        return None
    return store_kv(op, node, index_each_value=True)  # since CUDA gives each index one thread


def _store_and_attend(op: Emitter, store: OpNode, node: OpNode) -> ir.Value:
    kv_heads, head_size = size(store.keys, 1), size(store.keys, 3)
    q = as_cached(op, node, "q", 1, -1, size(node.y, 1))
    # Only the step's last tokens may have queries. The others borrow one, and are dropped.
    has_fewer_queries = node.positions is not store.positions
    if has_fewer_queries:
        rows = op.Max(op.Sub(store.positions, op.Slice(node.positions, [0], [1])), [0])
        q = op.Gather(q, rows, axis=1)
    y, *caches = op.GroupQueryAttention(
        q,
        *(as_cached(op, store, name, 1, -1, kv_heads * head_size) for name in "kv"),
        store.keys,
        store.values,
        *(op.input(name, ir.DataType.INT32, 1) for name in ("last", "end")),
        num_heads=node.heads,
        kv_num_heads=kv_heads,
        scale=node.scale,
        _domain=MICROSOFT,
        _outputs=3,
    )
    op.replace(store.raw, caches)
    if has_fewer_queries:
        y = op.Gather(y, op.Sub(node.positions, op.Slice(store.positions, [0], [1])), axis=1)
    return op.Reshape(y, [-1, size(node.y, 1)])


def _attention(op: Emitter, node: OpNode) -> ir.Value:
    if store := as_op(node.keys.producer(), "StoreKv"):
        return _store_and_attend(op, store, node)
    kv_heads, head_size = size(node.keys, 1), size(node.keys, 3)
    group = node.heads // kv_heads

    def swapped(x: ir.Value) -> ir.Value:
        return op.Transpose(x, perm=[0, 2, 1, 3]) if min(group, kv_heads) > 1 else x

    q = swapped(as_cached(op, node, "q", -1, kv_heads, group, head_size))
    q = op.Reshape(q, [1, -1, kv_heads * head_size])
    mask = attention_mask(op, node, group, node.keys.dtype)
    options = {"num_heads": kv_heads, "scale": node.scale, "_domain": MICROSOFT}
    y = op.MultiHeadAttention(q, node.keys, node.values, None, None, mask, **options)
    y = swapped(op.Reshape(y, [-1, group, kv_heads, head_size]))
    return op.Reshape(y, [-1, size(node.y, 1)])


CUDA = Lowerings(
    "CUDA",
    STOCK
    | {
        "store_kv": Lowering(_store_kv),
        "attention": Lowering(_attention, ["buckets", "query_bias"]),
        # These run on the kernels in kernels/cuda.
        "experts": Lowering(),
        "causal_conv": Lowering(options=["bias"]),
        "selective_scan": Lowering(options=["steps", "step_bias", "skip", "gate"]),
        "modal_scan": Lowering(),
    },
)
