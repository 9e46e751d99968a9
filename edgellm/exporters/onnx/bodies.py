"""Each `ai.edgellm` op in operators that stock ONNX Runtime has, from version 1.23.

A body takes the builder, its node (for attributes and fixed sizes) and the node's inputs.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from edgellm.bundle.manifest import BLOCK
from edgellm.exporters.onnx.cell_bodies import from_cells, to_cells
from edgellm.exporters.onnx.nodes import cache_head_size, get_input, size
from edgellm.models.ops import GATE_SILU
from edgellm.quant.tiles import TILE_ROWS

Value = Any  # a value in the body, or None for an absent input
_FLOAT = ir.DataType.FLOAT


def _attribute(node: ir.Node, name: str) -> Any:
    return node.attributes[name].value


def _normalized(op: Any, x: Value, weight: Value, epsilon: float) -> Value:
    mean_square = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), weight)


def _gated(op: Any, x: Value, kind: int) -> Value:
    first, second = op.Split(x, axis=1, num_outputs=2, _outputs=2)
    if kind == GATE_SILU:
        return op.Mul(op.Mul(first, op.Sigmoid(first)), second)
    return op.Mul(op.Gelu(first, approximate="tanh"), second)


def _rotated(op: Any, heads: Value, cos: Value, sin: Value, node: ir.Node, head_size: int) -> Value:
    if cos is None:
        return heads
    pairs = size(get_input(node, "cos"), 1)
    cos, sin = op.Unsqueeze(cos, [1]), op.Unsqueeze(sin, [1])
    a, b = op.Slice(heads, [0], [pairs], [2]), op.Slice(heads, [pairs], [2 * pairs], [2])
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if 2 * pairs < head_size:
        parts.append(op.Slice(heads, [2 * pairs], [head_size], [2]))
    return op.Concat(*parts, axis=2)


def _heads(op: Any, x: Value, offset: int, heads: int, head_size: int) -> Value:
    part = op.Slice(x, [offset], [offset + heads * head_size], [1])
    return op.Reshape(part, [-1, heads, head_size])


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
        x = _normalized(op, x, norm, _attribute(node, "epsilon"))
    if scales is None:
        y = op.Gemm(x, op.Cast(weight, to=_FLOAT), transB=1)
    else:
        tiles, blocks, bits = (size(get_input(node, "weight"), axis) for axis in range(3))
        codes = op.Reshape(op.Transpose(weight, perm=[0, 3, 1, 2, 4]), [-1, blocks, 4 * bits])
        scales = op.Reshape(op.Transpose(op.Cast(scales, to=_FLOAT), perm=[0, 2, 1]), [-1, blocks])
        y = op.MatMulNBits(
            x,
            codes,
            scales,
            K=size(get_input(node, "x"), 1),
            N=tiles * TILE_ROWS,
            bits=bits,
            block_size=BLOCK,
            accuracy_level=4,  # INT8 activations
            _domain="com.microsoft",
        )
        if tiles * TILE_ROWS != _attribute(node, "outputs"):
            y = op.Slice(y, [0], [_attribute(node, "outputs")], [1])
    if bias is not None:
        y = op.Add(y, bias)
    if _attribute(node, "gate"):
        y = _gated(op, y, _attribute(node, "gate"))
    return y if residual is None else op.Add(y, residual)


def embedding(op: Any, node: ir.Node, ids: Value, weight: Value, scales: Value) -> Value:
    if scales is None:
        return op.Cast(op.Gather(weight, ids), to=_FLOAT)
    blocks, bits = (size(get_input(node, "weight"), axis) for axis in (1, 2))
    tile, row = op.Div(ids, TILE_ROWS), op.Unsqueeze(op.Mod(ids, TILE_ROWS), [1])

    def own_row(tiled: Value, rows_first: list[int]) -> Value:
        tiles = op.Transpose(op.Gather(tiled, tile), perm=rows_first)
        return op.Cast(op.GatherND(tiles, row, batch_dims=1), to=_FLOAT)

    codes = op.Unsqueeze(own_row(weight, [0, 3, 1, 2, 4]), [-1])
    if bits == 4:
        high = op.Floor(op.Div(codes, 16.0))
        codes = op.Concat(op.Sub(codes, op.Mul(high, 16.0)), high, axis=-1)
    centred = op.Sub(op.Reshape(codes, [-1, blocks, BLOCK]), 2.0 ** (bits - 1))
    values = op.Mul(centred, op.Unsqueeze(own_row(scales, [0, 2, 1]), [-1]))
    return op.Slice(op.Reshape(values, [-1, blocks * BLOCK]), [0], [_attribute(node, "width")], [1])


def rms_norm(op: Any, node: ir.Node, x: Value, weight: Value, residual: Value) -> Value:
    runs = op.Reshape(x, [-1, size(get_input(node, "weight"), 0)])
    y = op.Reshape(_normalized(op, runs, weight, _attribute(node, "epsilon")), op.Shape(x))
    return y if residual is None else op.Add(y, residual)


def columns(op: Any, node: ir.Node, x: Value) -> Value:
    return op.Slice(x, [_attribute(node, "start")], [_attribute(node, "stop")], [1])


def gate(op: Any, node: ir.Node, x: Value) -> Value:
    return _gated(op, x, _attribute(node, "kind"))


def rotary(op: Any, node: ir.Node, x: Value, cos: Value, sin: Value) -> Value:
    head_size = _attribute(node, "head_size")
    heads = op.Reshape(x, [0, -1, head_size])
    return op.Reshape(_rotated(op, heads, cos, sin, node, head_size), [0, -1])


def store_kv(
    op: Any,
    node: ir.Node,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    slots: Value,
    positions: Value,
    cos: Value,
    sin: Value,
) -> tuple[Value, Value]:
    cache = get_input(node, "keys")
    heads, head_size = size(cache, 1), cache_head_size(cache)
    k = _heads(op, k, _attribute(node, "key_offset"), heads, head_size)
    k = _rotated(op, k, cos, sin, node, head_size)
    v = _heads(op, v, _attribute(node, "value_offset"), heads, head_size)

    # [tokens, heads, 3]: the slot, head and cell of each row to write.
    cells = op.Mod(positions, op.Shape(keys, start=2, end=3))
    slot_and_cell = op.Add(
        op.Mul(op.Reshape(slots, [-1, 1, 1]), [1, 0, 0]),
        op.Mul(op.Reshape(cells, [-1, 1, 1]), [0, 0, 1]),
    )
    head = op.Constant(value=ir.tensor([[0, h, 0] for h in range(heads)], ir.DataType.INT64))
    places = op.Add(slot_and_cell, head)
    return (
        op.ScatterND(keys, places, to_cells(op, k, cache)),
        op.ScatterND(values, places, to_cells(op, v, cache)),
    )


def attention(
    op: Any,
    node: ir.Node,
    q: Value,
    keys: Value,
    values: Value,
    slots: Value,
    positions: Value,
    cos: Value,
    sin: Value,
) -> Value:
    stored = get_input(node, "keys")
    kv_heads, head_size = size(stored, 1), cache_head_size(stored)
    heads, window = _attribute(node, "heads"), _attribute(node, "window")
    group = heads // kv_heads
    q = _heads(op, q, _attribute(node, "query_offset"), heads, head_size)
    q = op.Mul(_rotated(op, q, cos, sin, node, head_size), _attribute(node, "scale"))
    q = op.Transpose(op.Reshape(q, [-1, kv_heads, group, head_size]), perm=[1, 0, 2, 3])

    # Only the slots and cells in use are read, so the rest of the cache stays untouched.
    capacity = op.Shape(keys, start=2, end=3)
    cells = op.Min(op.Add(op.ReduceMax(positions), 1), capacity)
    first, end = op.ReduceMin(slots), op.Add(op.ReduceMax(slots), 1)

    def in_use(cache: Value) -> Value:  # [kv_heads, slots * cells, head_size]
        part = op.Slice(cache, op.Concat(first, [0], axis=0), op.Concat(end, cells, axis=0), [0, 2])
        by_head = op.Transpose(from_cells(op, part, stored), perm=[1, 0, 2, 3])
        return op.Reshape(by_head, [kv_heads, -1, head_size])

    # [tokens, slots, cells]. A cell holds the latest position that maps to it.
    position = op.Reshape(positions, [-1, 1, 1])
    age = op.Mod(op.Sub(position, op.Range(0, op.Squeeze(cells), 1)), capacity)
    recent = op.LessOrEqual(age, op.Min(position, window - 1) if window else position)
    slot_ids = op.Unsqueeze(op.Range(op.Squeeze(first), op.Squeeze(end), 1), [1])
    visible = op.And(recent, op.Equal(op.Reshape(slots, [-1, 1, 1]), slot_ids))
    mask = op.Where(op.Reshape(visible, [0, 1, -1]), op.Constant(value_float=0.0), float("-inf"))

    flat = op.Reshape(q, [kv_heads, -1, head_size])
    scores = op.MatMul(flat, op.Transpose(in_use(keys), perm=[0, 2, 1]))
    by_token = op.Reshape(scores, op.Concat(op.Shape(q, end=3), [-1], axis=0))
    weights = op.Reshape(op.Softmax(op.Add(by_token, mask), axis=-1), op.Shape(scores))
    y = op.Reshape(op.MatMul(weights, in_use(values)), [kv_heads, -1, group, head_size])
    return op.Reshape(op.Transpose(y, perm=[1, 0, 2, 3]), [-1, heads * head_size])


BODIES: dict[str, Callable[..., Any]] = {
    "Linear": linear,
    "Embedding": embedding,
    "RmsNorm": rms_norm,
    "Columns": columns,
    "Gate": gate,
    "Rotary": rotary,
    "StoreKv": store_kv,
    "Attention": attention,
}
