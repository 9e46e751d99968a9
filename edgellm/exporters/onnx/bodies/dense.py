"""Products, lookups, norms and gates."""

from typing import Any

import numpy as np
import onnx_ir as ir

from edgellm.bundle.manifest import BLOCK, TILE_ROWS
from edgellm.exporters.onnx.nodes import Value, attribute, get_input, size
from edgellm.models import ops

_FLOAT = ir.DataType.FLOAT


def normalized(op: Any, x: Value, weight: Value, epsilon: float) -> Value:
    mean_square = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), weight)


def activated(op: Any, x: Value, kind: int) -> Value:
    if kind == ops.GELU_TANH:
        return op.Gelu(x, approximate="tanh")
    return op.Mul(x, op.Sigmoid(x)) if kind == ops.SILU else op.Relu(x) if kind == ops.RELU else x


def gated(op: Any, x: Value, kind: int) -> Value:
    first, second = op.Split(x, axis=1, num_outputs=2, _outputs=2)
    return op.Mul(activated(op, first, kind), second)


def _bytes(op: Any, values: Any) -> Value:
    return op.Constant(value=ir.tensor(np.array(values, np.uint8)))


def _unpacked(op: Any, packed: Value, bits: int) -> Value:
    """From [rows, blocks, bytes] to a byte for each code."""
    if bits == 8:
        return packed

    def fields(part: Value, shape: list[int], places: Any, mask: int) -> Value:
        moved = op.BitShift(op.Reshape(part, [0, 0, *shape]), _bytes(op, places), direction="RIGHT")
        return op.Reshape(op.BitwiseAnd(moved, _bytes(op, mask)), [0, 0, BLOCK])

    codes = fields(op.Slice(packed, [0], [16], [2]), [16, 1], [0, 4], 15)
    if bits == 4:
        return codes
    tops = fields(op.Slice(packed, [16], [20], [2]), [1, 4, 1], np.arange(8).reshape(4, 1, 2), 1)
    return op.BitwiseOr(codes, op.BitShift(tops, _bytes(op, 4), direction="LEFT"))


def product(
    op: Any, x: Value, weight: Value, scales: Value, stored: ir.Value, shape: tuple[int, int]
) -> Value:
    """`x` times a weight of this shape, which is `stored` or a part of it."""
    if scales is None:
        return op.Gemm(x, op.Cast(weight, to=_FLOAT), transB=1)
    (outputs, inputs), blocks, bits = shape, size(stored, 1), size(stored, 2)
    codes = op.Reshape(op.Transpose(weight, perm=[0, 3, 1, 2, 4]), [-1, blocks, 4 * bits])
    if bits == 5:  # MatMulNBits lacks this width
        codes, bits = (
            op.Cast(
                op.Add(op.Cast(_unpacked(op, codes, bits), to=_FLOAT), 128.0 - 16),
                to=ir.DataType.UINT8,
            ),
            8,
        )
    y = op.MatMulNBits(
        x,
        codes,
        op.Reshape(op.Transpose(op.Cast(scales, to=_FLOAT), perm=[0, 2, 1]), [-1, blocks]),
        K=inputs,
        N=outputs + -outputs % TILE_ROWS,
        bits=bits,
        block_size=BLOCK,
        accuracy_level=4,  # INT8 activations
        _domain="com.microsoft",
    )
    return op.Slice(y, [0], [outputs], [1]) if outputs % TILE_ROWS else y


def linear(
    op: Any,
    node: ir.Node,
    x: Value,
    weight: Value,
    scales: Value,
    bias: Value,
    norm: Value,
    residual: Value,
) -> Value:
    if norm is not None:
        x = normalized(op, x, norm, attribute(node, "epsilon"))
    shape = (attribute(node, "outputs"), size(get_input(node, "x"), 1))
    y = product(op, x, weight, scales, get_input(node, "weight"), shape)
    if bias is not None:
        y = op.Add(y, bias)
    if attribute(node, "gate"):
        y = gated(op, y, attribute(node, "gate"))
    return y if residual is None else op.Add(y, residual)


def embedding(op: Any, node: ir.Node, ids: Value, weight: Value, scales: Value) -> Value:
    if scales is None:
        return op.Cast(op.Gather(weight, ids), to=_FLOAT)
    blocks, bits = (size(get_input(node, "weight"), axis) for axis in (1, 2))
    tile, row = op.Div(ids, TILE_ROWS), op.Unsqueeze(op.Mod(ids, TILE_ROWS), [1])

    def own_row(tiled: Value, rows_first: list[int]) -> Value:
        tiles = op.Transpose(op.Gather(tiled, tile), perm=rows_first)
        return op.GatherND(tiles, row, batch_dims=1)

    packed = op.Reshape(own_row(weight, [0, 3, 1, 2, 4]), [-1, blocks, 4 * bits])
    centred = op.Sub(op.Cast(_unpacked(op, packed, bits), to=_FLOAT), 2.0 ** (bits - 1))
    values = op.Mul(centred, op.Unsqueeze(op.Cast(own_row(scales, [0, 2, 1]), to=_FLOAT), [-1]))
    return op.Slice(op.Reshape(values, [-1, blocks * BLOCK]), [0], [attribute(node, "width")], [1])


def rms_norm(op: Any, node: ir.Node, x: Value, weight: Value, residual: Value) -> Value:
    runs = op.Reshape(x, [-1, size(get_input(node, "weight"), 0)])
    y = op.Reshape(normalized(op, runs, weight, attribute(node, "epsilon")), op.Shape(x))
    return y if residual is None else op.Add(y, residual)


def columns(op: Any, node: ir.Node, x: Value) -> Value:
    return op.Slice(x, [attribute(node, "start")], [attribute(node, "stop")], [1])


def gate(op: Any, node: ir.Node, x: Value) -> Value:
    return gated(op, x, attribute(node, "kind"))
