"""Matmuls, lookups, norms and gates."""

from typing import Any

import numpy as np
import onnx_ir as ir

from edgellm import ops
from edgellm.bundle.formats import FORMATS, TILE_ROWS, WeightFormat, packed_format
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS
from edgellm.exporters.onnx.nodes import FLOAT, MICROSOFT, OpNode, Value, size
from edgellm.ops.dense import FUNCTIONS


def normalized(op: Any, x: Value, weight: Value, epsilon: float) -> Value:
    mean_square = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), weight)


def normalized_x(op: Any, node: OpNode) -> Value:
    return normalized(op, node.x, node.norm, node.epsilon) if node.norm else node.x


def added(op: Any, x: Value, optional: Value) -> Value:
    return op.Add(x, optional) if optional else x


def columns_of(op: Any, node: OpNode, name: str, width: int) -> Value:
    start = node[node.schema.offsets[name]]
    return op.Slice(node[name], [start], [start + width], [1])


def activated(op: Any, x: Value, kind: int) -> Value:
    if kind in {ops.GELU, ops.GELU_TANH}:
        return op.Gelu(x, approximate="tanh" if kind == ops.GELU_TANH else "none")
    return op.Mul(x, op.Sigmoid(x)) if kind == ops.SILU else op.Relu(x) if kind == ops.RELU else x


def gated(op: Any, x: Value, kind: int) -> Value:
    first, second = op.Split(x, axis=1, num_outputs=2, _outputs=2)
    return op.Mul(activated(op, first, kind), second)


def summed(op: Any, x: Value, axis: int, keep: bool = True) -> Value:
    """In order, where ReduceSum would choose an order by the count of tokens."""
    return op.Gather(op.CumSum(x, axis), [-1] if keep else -1, axis=axis)


def _bytes(op: Any, values: Any) -> Value:
    return op.Constant(value=ir.tensor(np.array(values, np.uint8)))


def _nibbles(op: Any, tiles: Value) -> tuple[Value, Value]:
    """Tiles of 5-bit codes as two sets of 4-bit ones: the low bits, and the top bit."""
    shifts = _bytes(op, np.arange(0, 8, 2).reshape(4, 1, 1))
    pairs = op.BitShift(op.Slice(tiles, [4], [5], [2]), shifts, direction="RIGHT")
    second = op.BitShift(op.BitwiseAnd(pairs, _bytes(op, 2)), _bytes(op, 3), direction="LEFT")
    return op.Slice(tiles, [0], [4], [2]), op.BitwiseOr(op.BitwiseAnd(pairs, _bytes(op, 1)), second)


def matmul(
    op: Any, x: Value, weight: Value, scales: Value, stored: Value, shape: tuple[int, int]
) -> Value:
    """`x` times a weight of this shape, which is `stored` or a part of it."""
    if scales is None:
        return op.Gemm(x, op.Cast(weight, to=FLOAT), transB=1)
    outputs, inputs = shape
    groups = size(stored, 1)
    packed = packed_format(4 * size(stored, 2))
    rows = outputs + -outputs % TILE_ROWS
    scales = op.Reshape(op.Transpose(op.Cast(scales, to=FLOAT), perm=[0, 2, 1]), [-1, groups])

    def multiply(tiles: Value, scales: Value, form: WeightFormat, *zero_point: int) -> Value:
        return op.MatMulNBits(
            x,
            op.Reshape(op.Transpose(tiles, perm=[0, 3, 1, 2, 4]), [-1, groups, form.group_bytes]),
            scales,
            *(op.Expand(_bytes(op, 0x11 * z), [rows, -(-groups // 2)]) for z in zero_point),
            K=inputs,
            N=rows,
            bits=form.bits,
            block_size=form.group_size,
            accuracy_level=4,  # INT8 activations
            _domain=MICROSOFT,
        )

    if "rows" in packed.layouts:
        y = multiply(weight, scales, packed)
    else:  # MatMulNBits lacks 5 bits. To widen them to 8 would take several times the memory.
        low, tops = _nibbles(op, weight)
        int4 = FORMATS["int4"]
        y = op.Add(multiply(low, scales, int4, 0), multiply(tops, op.Mul(scales, 16.0), int4, 1))
    return op.Slice(y, [0], [outputs], [1]) if outputs % TILE_ROWS else y


@FALLBACKS.register
def linear(op: Any, node: OpNode) -> Value:
    shape = (node.outputs, size(node.x, 1))
    y = matmul(op, normalized_x(op, node), node.weight, node.scales, node.weight, shape)
    y = added(op, y, node.bias)
    if node.gate:
        y = gated(op, y, node.gate)
    y = activated(op, y, node.activation)
    if node.scale != 1:
        y = op.Mul(y, node.scale)
    if node.factor:
        y = op.Mul(y, columns_of(op, node, "factor", node.outputs // (2 if node.gate else 1)))
    if node.post_norm and not node.centered:
        y = normalized(op, y, node.post_norm, node.post_epsilon)
    y = added(op, y, node.residual)
    if node.centered:
        y = op.LayerNormalization(y, node.post_norm, node.post_bias, epsilon=node.post_epsilon)
    return op.Mul(y, node.post_scale) if node.post_scale else y


def unpacked(op: Any, packed_bytes: Value, form: WeightFormat) -> Value:
    """Codes [tokens, groups, group size], from each group's bytes as floats."""
    codes = op.Unsqueeze(packed_bytes, [-1])
    if form.bits < 8:
        high = op.Floor(op.Div(codes, 16.0))
        codes = op.Concat(op.Sub(codes, op.Mul(high, 16.0)), high, axis=-1)
    return op.Reshape(codes, [0, 0, form.group_size])


def dequantized(op: Any, node: OpNode, codes: Value, scales: Value, form: WeightFormat) -> Value:
    """An embedding's rows, from their codes and their scales [tokens, groups]."""
    values = op.Mul(op.Sub(codes, float(form.zero_point)), op.Unsqueeze(scales, [-1]))
    padded = op.Reshape(values, [-1, size(node.weight, 1) * form.group_size])
    return op.Slice(padded, [0], [node.width], [1])


@FALLBACKS.register
def embedding(op: Any, node: OpNode) -> Value:
    if node.scales is None:
        return op.Cast(op.Gather(node.weight, node.ids), to=FLOAT)
    form = packed_format(4 * size(node.weight, 2))
    tile = op.Div(node.ids, TILE_ROWS)
    row = op.Unsqueeze(op.Mod(node.ids, TILE_ROWS), [1])

    def row_of(tiles: Value, rows_first: tuple[int, ...] = (0, 3, 1, 2, 4)) -> Value:
        rows = op.GatherND(op.Transpose(tiles, perm=rows_first), row, batch_dims=1)
        return op.Cast(rows, to=FLOAT)

    tiles = op.Gather(node.weight, tile)
    if form.bits == 5:
        low, tops = (unpacked(op, row_of(part), form) for part in _nibbles(op, tiles))
        codes = op.Add(low, op.Mul(tops, 16.0))
    else:
        codes = unpacked(op, row_of(tiles), form)
    return dequantized(op, node, codes, row_of(op.Gather(node.scales, tile), (0, 2, 1)), form)


@FALLBACKS.register
def rms_norm(op: Any, node: OpNode) -> Value:
    runs = op.Reshape(node.x, [-1, size(node.weight, 0)])
    y = op.Reshape(normalized(op, runs, node.weight, node.epsilon), op.Shape(node.x))
    return added(op, y, node.residual)


@FALLBACKS.register
def columns(op: Any, node: OpNode) -> Value:
    return op.Slice(node.x, [node.start], [node.stop], [1])


@FALLBACKS.register
def activation(op: Any, node: OpNode) -> Value:
    return activated(op, node.x, node.kind)


@FALLBACKS.register
def gate(op: Any, node: OpNode) -> Value:
    return gated(op, node.x, node.kind)


@FALLBACKS.register
def elementwise(op: Any, node: OpNode) -> Value:
    name = FUNCTIONS[node.function]
    return activated(op, node.x, ops.GELU_TANH) if name == "GeluTanh" else getattr(op, name)(node.x)


@FALLBACKS.register
def batch_matmul(op: Any, node: OpNode) -> Value:
    return op.MatMul(node.a, node.b)


@FALLBACKS.register
def sinkhorn(op: Any, node: OpNode) -> Value:
    epsilon = op.Constant(value_float=node.epsilon)
    x = op.Add(op.Softmax(node.x, axis=2), epsilon)
    for axis in (1, *(2, 1) * (node.rounds - 1)):
        x = op.Div(x, op.Add(summed(op, x, axis), epsilon))
    return x
