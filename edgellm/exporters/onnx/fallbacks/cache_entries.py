"""`ops.cache_entries` in stock operators, for the fallbacks that write and read a cache."""

import math
from typing import Any

import onnx_ir as ir

from edgellm.bundle.formats import KV_GROUP_SIZE
from edgellm.exporters.onnx.nodes import FLOAT, OpNode, Value, cache_head_size, size
from edgellm.ops.cache_entries import EXPONENT_BIAS, OVERFLOW, STEPS_PER_OCTAVE

_STEPS_PER_NAT = STEPS_PER_OCTAVE / math.log(2)


def to_entries(op: Any, heads: Value, cache: Value) -> Value:
    """`heads` is [tokens, heads, head size]."""
    if cache.dtype != ir.DataType.INT8:
        return op.Cast(heads, to=cache.dtype)
    width = cache_head_size(cache)
    padded = op.Pad(heads, [0, 0, 0, 0, 0, -width % KV_GROUP_SIZE])
    groups = op.Abs(op.Reshape(padded, [0, 0, -1, KV_GROUP_SIZE]))
    peaks = op.ReduceMax(groups, [3], keepdims=0)
    exponents = op.Ceil(op.Mul(op.Log(op.Div(peaks, 127.0)), _STEPS_PER_NAT))
    exponents = op.Clip(op.Add(exponents, float(EXPONENT_BIAS)), -128.0, float(OVERFLOW))
    # ReduceMax may pass over a NaN, and a sum cannot.
    exponents = op.Where(
        op.IsNaN(op.ReduceSum(groups, [3], keepdims=0)), float(OVERFLOW), exponents
    )
    codes = op.Clip(op.Round(op.Div(heads, _scales(op, exponents, width))), -127.0, 127.0)
    return op.Cast(op.Concat(codes, exponents, axis=2), to=cache.dtype)


def from_entries(op: Any, entries: Value, cache: Value) -> Value:
    entries = op.Cast(entries, to=FLOAT)
    if cache.dtype != ir.DataType.INT8:
        return entries
    width = cache_head_size(cache)
    codes = op.Slice(entries, [0], [width], [-1])
    exponents = op.Slice(entries, [width], [2 * width], [-1])
    return op.Mul(codes, _scales(op, exponents, width))


def _scales(op: Any, exponents: Value, width: int) -> Value:
    """The scale of each of a head's values."""
    scales = op.Exp(op.Div(op.Sub(exponents, float(EXPONENT_BIAS)), _STEPS_PER_NAT))
    scales = op.Where(
        op.Equal(exponents, float(OVERFLOW)), op.Constant(value_float=math.nan), scales
    )
    return op.Gather(scales, [index // KV_GROUP_SIZE for index in range(width)], axis=-1)


def entry_indices(op: Any, slots: Value, heads: int, entries: Value) -> Value:
    """[..., heads, n, 3], for GatherND and ScatterND. `entries` is [..., heads or 1, n, 1]."""
    head = op.Constant(value=ir.tensor([[[0, h, 0]] for h in range(heads)], ir.DataType.INT64))
    return op.Add(op.Add(op.Mul(slots, [1, 0, 0]), op.Mul(entries, [0, 0, 1])), head)


def written(op: Any, node: OpNode, cache: Value, heads: Value, stride: int = 1) -> Value:
    """The cache with the heads of the last of every `stride` tokens in it."""
    entries = op.Div(node.positions, stride) if stride > 1 else node.positions
    entries = op.Mod(entries, op.Shape(cache, start=2, end=3))
    slots, entries = (op.Reshape(x, [-1, 1, 1, 1]) for x in (node.slots, entries))
    indices = entry_indices(op, slots, size(cache, 1), entries)
    new = op.Unsqueeze(to_entries(op, heads, cache), [2])
    if stride > 1:
        last = op.Equal(op.Mod(node.positions, stride), stride - 1)
        indices, new = (op.Compress(part, last, axis=0) for part in (indices, new))
    return op.ScatterND(cache, indices, new)
