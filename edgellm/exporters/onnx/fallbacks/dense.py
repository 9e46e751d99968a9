"""Products, lookups, norms and gates."""

from typing import Any

import numpy as np
import onnx_ir as ir

from edgellm import ops
from edgellm.bundle.manifest import BLOCK, TILE_ROWS
from edgellm.exporters.onnx.nodes import Value, attribute, get_input, size

_FLOAT = ir.DataType.FLOAT
# In the kernel's order. Each is a stock operator, but for the last, which is a form of Gelu.
FUNCTIONS = ("Sin", "Cos", "Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Softplus", "Gelu", "GeluTanh")


def normalized(op: Any, x: Value, weight: Value, epsilon: float) -> Value:
    mean_square = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), weight)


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
    tops, places = op.Slice(tiles, [4], [5], [2]), np.arange(0, 8, 2).reshape(4, 1, 1)
    pairs = op.BitShift(tops, _bytes(op, places), direction="RIGHT")
    second = op.BitShift(op.BitwiseAnd(pairs, _bytes(op, 2)), _bytes(op, 3), direction="LEFT")
    return op.Slice(tiles, [0], [4], [2]), op.BitwiseOr(op.BitwiseAnd(pairs, _bytes(op, 1)), second)


def product(
    op: Any, x: Value, weight: Value, scales: Value, stored: ir.Value, shape: tuple[int, int]
) -> Value:
    """`x` times a weight of this shape, which is `stored` or a part of it."""
    if scales is None:
        return op.Gemm(x, op.Cast(weight, to=_FLOAT), transB=1)
    (outputs, inputs), blocks, bits = shape, size(stored, 1), size(stored, 2)
    rows = outputs + -outputs % TILE_ROWS
    scales = op.Reshape(op.Transpose(op.Cast(scales, to=_FLOAT), perm=[0, 2, 1]), [-1, blocks])

    def multiply(tiles: Value, scales: Value, bits: int, *zero_point: int) -> Value:
        return op.MatMulNBits(
            x,
            op.Reshape(op.Transpose(tiles, perm=[0, 3, 1, 2, 4]), [-1, blocks, 4 * bits]),
            scales,
            *(op.Expand(_bytes(op, 0x11 * z), [rows, -(-blocks // 2)]) for z in zero_point),
            K=inputs,
            N=rows,
            bits=bits,
            block_size=BLOCK,
            accuracy_level=4,  # INT8 activations
            _domain="com.microsoft",
        )

    if bits == 5:
        # MatMulNBits lacks this width. To widen it to 8 bits would take several times the memory.
        low, tops = _nibbles(op, weight)
        y = op.Add(multiply(low, scales, 4, 0), multiply(tops, op.Mul(scales, 16.0), 4, 1))
    else:
        y = multiply(weight, scales, bits)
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
    factor: Value,
    post_norm: Value,
    post_bias: Value,
    post_scale: Value,
) -> Value:
    if norm is not None:
        x = normalized(op, x, norm, attribute(node, "epsilon"))
    shape = (attribute(node, "outputs"), size(get_input(node, "x"), 1))
    y = product(op, x, weight, scales, get_input(node, "weight"), shape)
    if bias is not None:
        y = op.Add(y, bias)
    if gate_kind := attribute(node, "gate"):
        y = gated(op, y, gate_kind)
    options = node.attributes
    y = activated(op, y, options.get_int("activation", 0))
    if "scale" in options:
        y = op.Mul(y, attribute(node, "scale"))
    if factor is not None:
        start, width = options.get_int("factor_offset", 0), shape[0] // (2 if gate_kind else 1)
        y = op.Mul(y, op.Slice(factor, [start], [start + width], [1]))
    centered, epsilon = options.get_int("centered", 0), options.get_float("post_epsilon", 0.0)
    if post_norm is not None and not centered:
        y = normalized(op, y, post_norm, epsilon)
    if residual is not None:
        y = op.Add(y, residual)
    if centered:
        y = op.LayerNormalization(y, post_norm, post_bias, epsilon=epsilon)
    return y if post_scale is None else op.Mul(y, post_scale)


def embedding(op: Any, node: ir.Node, ids: Value, weight: Value, scales: Value) -> Value:
    if scales is None:
        return op.Cast(op.Gather(weight, ids), to=_FLOAT)
    blocks, bits = (size(get_input(node, "weight"), axis) for axis in (1, 2))
    tile, row = op.Div(ids, TILE_ROWS), op.Unsqueeze(op.Mod(ids, TILE_ROWS), [1])

    def own_row(tiles: Value, rows_first: list[int]) -> Value:
        return op.Cast(
            op.GatherND(op.Transpose(tiles, perm=rows_first), row, batch_dims=1), to=_FLOAT
        )

    def own_codes(tiles: Value) -> Value:
        codes = op.Unsqueeze(own_row(tiles, [0, 3, 1, 2, 4]), [-1])
        if bits < 8:
            high = op.Floor(op.Div(codes, 16.0))
            codes = op.Concat(op.Sub(codes, op.Mul(high, 16.0)), high, axis=-1)
        return op.Reshape(codes, [-1, blocks, BLOCK])

    if bits == 5:
        low, tops = map(own_codes, _nibbles(op, op.Gather(weight, tile)))
        codes = op.Add(low, op.Mul(tops, 16.0))
    else:
        codes = own_codes(op.Gather(weight, tile))
    own_scales = op.Unsqueeze(own_row(op.Gather(scales, tile), [0, 2, 1]), [-1])
    values = op.Mul(op.Sub(codes, 2.0 ** (bits - 1)), own_scales)
    return op.Slice(op.Reshape(values, [-1, blocks * BLOCK]), [0], [attribute(node, "width")], [1])


def rms_norm(op: Any, node: ir.Node, x: Value, weight: Value, residual: Value) -> Value:
    runs = op.Reshape(x, [-1, size(get_input(node, "weight"), 0)])
    y = op.Reshape(normalized(op, runs, weight, attribute(node, "epsilon")), op.Shape(x))
    return y if residual is None else op.Add(y, residual)


def columns(op: Any, node: ir.Node, x: Value) -> Value:
    return op.Slice(x, [attribute(node, "start")], [attribute(node, "stop")], [1])


def activation(op: Any, node: ir.Node, x: Value) -> Value:
    return activated(op, x, attribute(node, "kind"))


def gate(op: Any, node: ir.Node, x: Value) -> Value:
    return gated(op, x, attribute(node, "kind"))


def elementwise(op: Any, node: ir.Node, x: Value) -> Value:
    name = FUNCTIONS[attribute(node, "function")]
    return activated(op, x, ops.GELU_TANH) if name == "GeluTanh" else getattr(op, name)(x)


def batch_matmul(op: Any, node: ir.Node, a: Value, b: Value) -> Value:
    return op.MatMul(a, b)


def sinkhorn(op: Any, node: ir.Node, x: Value) -> Value:
    epsilon = op.Constant(value_float=attribute(node, "epsilon"))
    x = op.Add(op.Softmax(x, axis=2), epsilon)
    for axis in (1, *(2, 1) * (attribute(node, "rounds") - 1)):
        x = op.Div(x, op.Add(summed(op, x, axis), epsilon))
    return x
