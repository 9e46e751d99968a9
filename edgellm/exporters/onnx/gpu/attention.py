"""Writing and reading the KV cache.

GroupQueryAttention does both at once, where it fits. It has no ring in ONNX Runtime 1.23, cannot
read a cache without writing it, and has no float32 on CUDA. Those layers write with ScatterND, and
read every cell through MultiHeadAttention and a mask. Neither way needs a shape at run time, so
either can be part of a CUDA graph.

WebGPU reads with plain products. On Mesa's Vulkan, its fused attention is wrong from 32 queries on.
"""

import numpy as np
import onnx_ir as ir

from edgellm.bundle.manifest import Provider
from edgellm.exporters.onnx.emitter import FLOAT, HALF, Emitter
from edgellm.exporters.onnx.fallbacks.full import shared_gains
from edgellm.exporters.onnx.gpu.dense import MICROSOFT
from edgellm.exporters.onnx.nodes import attribute, find_input, get_input, size

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_FLASH_HEAD_SIZES = range(8, 257, 8)


class Caches:
    def __init__(self, op: Emitter, provider: Provider) -> None:
        self._op, self._provider = op, provider

    def _as_cached(self, node: ir.Node, name: str, *shape: int) -> ir.Value:
        dtype = get_input(node, "keys").dtype
        return self._op.Reshape(self._op.as_type(get_input(node, name), dtype), list(shape))

    def store_kv(self, node: ir.Node) -> list[ir.Value] | None:
        """None leaves the node for its first reader to take in."""
        op, keys = self._op, get_input(node, "keys")
        heads, head_size = size(keys, 1), size(keys, 3)
        reader = node.outputs[0].consumers()[0]
        window, plain = attribute(reader, "window"), not find_input(reader, "buckets")
        if (
            self._provider == "cuda"
            and keys.dtype == HALF
            and plain
            and not window
            and head_size in _FLASH_HEAD_SIZES
        ):
            return None
        # CUDA gives each index one thread, so there every value gets an index of its own.
        shape = (1, heads, 1, head_size) if self._provider == "cuda" else (1, heads, 1)
        in_a_cell = np.moveaxis(np.indices(shape, np.int64), 0, -1)[0, :, 0]
        cells = op.input(f"places.{window}", _INT64, "tokens")
        cells = op.Reshape(cells, [-1, *[1] * in_a_cell.ndim])
        places = op.Add(op.Mul(cells, [0, 0, 1, 0][: len(shape)]), in_a_cell)
        return [
            op.ScatterND(
                get_input(node, cache), places, self._as_cached(node, x, -1, heads, head_size)
            )
            for cache, x in (("keys", "k"), ("values", "v"))
        ]

    def writer_of(self, attention: ir.Node) -> ir.Node | None:
        writer = get_input(attention, "keys").producer()
        return writer if writer and writer.op_type == "StoreKv" else None

    def store_and_attend(self, store: ir.Node, node: ir.Node) -> list[ir.Value]:
        """The attention's output, then the keys and values."""
        op, keys, width = self._op, get_input(store, "keys"), size(node.outputs[0], 1)
        kv_heads, head_size = size(keys, 1), size(keys, 3)
        q = self._as_cached(node, "q", 1, -1, width)
        positions, own = get_input(store, "positions"), get_input(node, "positions")
        if own is not positions:
            # Only the step's last tokens have queries. The others borrow one, and are dropped.
            q = op.Gather(q, op.Max(op.Sub(positions, op.Slice(own, [0], [1])), [0]), axis=1)
        y, *cache = op.GroupQueryAttention(
            q,
            *(self._as_cached(store, name, 1, -1, kv_heads * head_size) for name in "kv"),
            keys,
            get_input(store, "values"),
            op.input("last", _INT32, 1),
            op.input("end", _INT32, 1),
            num_heads=attribute(node, "heads"),
            kv_num_heads=kv_heads,
            scale=attribute(node, "scale"),
            _domain=MICROSOFT,
            _outputs=3,
        )
        if own is not positions:
            y = op.Gather(y, op.Sub(own, op.Slice(positions, [0], [1])), axis=1)
        return [op.Reshape(y, [-1, width]), *cache]

    def attend(self, node: ir.Node) -> ir.Value:
        """The query heads that share a KV head go in as further tokens."""
        op, keys = self._op, get_input(node, "keys")
        kv_heads, head_size = size(keys, 1), size(keys, 3)
        group = attribute(node, "heads") // kv_heads

        def swapped(x: ir.Value) -> ir.Value:
            return op.Transpose(x, perm=[0, 2, 1, 3]) if min(group, kv_heads) > 1 else x

        q = self._as_cached(node, "q", -1, kv_heads, group, head_size)
        if self._provider == "webgpu":
            return op.Reshape(self._attend_plainly(node, q, group), [-1, size(node.outputs[0], 1)])
        y = op.MultiHeadAttention(
            op.Reshape(swapped(q), [1, -1, kv_heads * head_size]),
            keys,
            get_input(node, "values"),
            None,
            None,
            self._mask(node, group, keys.dtype),
            num_heads=kv_heads,
            scale=attribute(node, "scale"),
            _domain=MICROSOFT,
        )
        y = swapped(op.Reshape(y, [-1, group, kv_heads, head_size]))
        return op.Reshape(y, [-1, size(node.outputs[0], 1)])

    def _attend_plainly(self, node: ir.Node, q: ir.Value, group: int) -> ir.Value:
        op, keys = self._op, get_input(node, "keys")
        kv_heads, head_size = size(keys, 1), size(keys, 3)
        # The queries are transposed, since they are far smaller than the keys.
        q = op.Transpose(op.Mul(q, attribute(node, "scale")), perm=[1, 3, 0, 2])
        scores = op.MatMul(keys, op.Reshape(q, [1, kv_heads, head_size, -1]))
        scores = op.as_type(op.Transpose(scores, perm=[0, 1, 3, 2]), FLOAT)
        weights = op.Softmax(op.Add(scores, self._mask(node, group, FLOAT)), axis=-1)
        y = op.MatMul(op.as_type(weights, keys.dtype), get_input(node, "values"))
        return op.Transpose(op.Reshape(y, [kv_heads, -1, group, head_size]), perm=[1, 0, 2, 3])

    def _mask(self, node: ir.Node, group: int, dtype: ir.DataType | None) -> ir.Value:
        op, window = self._op, attribute(node, "window")
        positions = op.Reshape(op.as_type(get_input(node, "positions"), FLOAT), [-1, 1])
        queries = op.Reshape(op.Add(positions, np.zeros(group)), [1, 1, -1, 1])
        # Negative for a cell that is in the future, or out of the window.
        margin = ages = op.Sub(
            queries, op.input(f"held.{window}", FLOAT, f"cells_{window or 'all'}")
        )
        if window:
            margin = op.Min(margin, op.Add(op.Neg(margin), float(window - 1)))
        # Finite, since a fused softmax may meet a run of cells that are all hidden.
        mask = op.Mul(op.Clip(margin, -1.0, 0.0), 6e4 if dtype == HALF else 1e30)
        if buckets := find_input(node, "buckets"):
            assert group == 1, "gains need a KV head for each head"
            distances = op.as_type(op.Squeeze(ages, [0, 1]), _INT64)
            mask = op.Add(
                mask, shared_gains(op, node, distances, buckets, get_input(node, "query_gains"))
            )
        return op.as_type(mask, dtype)
