"""`models.kv_cells` in stock operators, for the bodies that write and read a cache."""

import math
from typing import Any

import onnx_ir as ir

from edgellm.bundle.manifest import BLOCK
from edgellm.exporters.onnx.nodes import cache_head_size
from edgellm.ops.cache_entries import EXPONENT_BIAS, OVERFLOW, STEPS_PER_OCTAVE

_STEPS_PER_NAT = STEPS_PER_OCTAVE / math.log(2)


def to_entries(op: Any, heads: Any, cache: ir.Value) -> Any:
    """`heads` is [tokens, heads, head size]."""
    if cache.dtype != ir.DataType.INT8:
        return op.Cast(heads, to=cache.dtype)
    size = cache_head_size(cache)
    padded = op.Pad(heads, [0, 0, 0, 0, 0, -size % BLOCK])
    blocks = op.Abs(op.Reshape(padded, [0, 0, -1, BLOCK]))
    peaks = op.ReduceMax(blocks, [3], keepdims=0)
    exponents = op.Ceil(op.Mul(op.Log(op.Div(peaks, 127.0)), _STEPS_PER_NAT))
    exponents = op.Clip(op.Add(exponents, float(EXPONENT_BIAS)), -128.0, float(OVERFLOW))
    # ReduceMax may pass over a NaN, and a sum cannot.
    exponents = op.Where(
        op.IsNaN(op.ReduceSum(blocks, [3], keepdims=0)), float(OVERFLOW), exponents
    )
    codes = op.Clip(op.Round(op.Div(heads, _steps(op, exponents, size))), -127.0, 127.0)
    return op.Cast(op.Concat(codes, exponents, axis=2), to=cache.dtype)


def from_entries(op: Any, cells: Any, cache: ir.Value) -> Any:
    cells = op.Cast(cells, to=ir.DataType.FLOAT)
    if cache.dtype != ir.DataType.INT8:
        return cells
    size = cache_head_size(cache)
    codes, exponents = op.Slice(cells, [0], [size], [-1]), op.Slice(cells, [size], [2 * size], [-1])
    return op.Mul(codes, _steps(op, exponents, size))


def _steps(op: Any, exponents: Any, size: int) -> Any:
    """The step of each of a head's values."""
    steps = op.Exp(op.Div(op.Sub(exponents, float(EXPONENT_BIAS)), _STEPS_PER_NAT))
    steps = op.Where(op.Equal(exponents, float(OVERFLOW)), op.Constant(value_float=math.nan), steps)
    return op.Gather(steps, [index // BLOCK for index in range(size)], axis=-1)
