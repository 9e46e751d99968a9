"""The table of weight formats, and the sizes and packing that follow from it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Format = Literal["fp32", "fp16", "int8", "int5", "int4"]
Formats = dict[str, Format]  # by tensor name
Layout = Literal["rows", "tiles"]
Shape = tuple[int, ...]

TILE_ROWS = 16  # rows that the `tiles` layout stores together
KV_GROUP_SIZE = 32  # values of an int8 KV cache that share an exponent
# In a group of 5-bit codes, bit 2g + h of extra byte j is the top bit of code 8g + 2j + h.
_TOP_BIT_ORDER = np.arange(32).reshape(4, 4, 2).swapaxes(0, 1).ravel()


@dataclass(frozen=True)
class WeightFormat:
    """Floats, or groups of codes along a row: a weight is (code - zero_point) * scale."""

    name: Format
    bits: int
    dtype: str  # of the floats, or of the scales
    group_size: int = 1
    layouts: tuple[Layout, ...] = ("rows",)

    @property
    def quantized(self) -> bool:
        return self.group_size > 1

    @property
    def zero_point(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def group_bytes(self) -> int:
        return self.group_size * self.bits // 8

    def shapes(self, shape: Shape, layout: Layout) -> tuple[Shape, Shape]:
        """The stored shapes of a quantized matrix's codes and scales."""
        groups = -(-shape[-1] // self.group_size)
        if layout == "rows":
            return (shape[0], groups, self.group_bytes), (shape[0], groups)
        tiles = -(-shape[0] // TILE_ROWS)
        return (tiles, groups, self.group_bytes // 4, TILE_ROWS, 4), (tiles, groups, TILE_ROWS)

    def sizes(self, shape: Shape, layout: Layout) -> tuple[int, int]:
        """The bytes of a tensor's floats or codes, and of its scales."""
        itemsize = np.dtype(self.dtype).itemsize
        if not self.quantized:
            return math.prod(shape) * itemsize, 0
        codes, scales = self.shapes(shape, layout)
        return math.prod(codes), math.prod(scales) * itemsize

    def pack(self, codes: NDArray[Any]) -> NDArray[Any]:
        """The last axis is a group. Of two codes that share a byte, the first has the low half."""
        if self.bits == 8:
            return codes
        nibbles: NDArray[Any] = codes[..., 0::2] & 15 | codes[..., 1::2] << 4
        if self.bits == 4:
            return nibbles
        top_bits = np.packbits((codes >> 4).take(_TOP_BIT_ORDER, -1), -1, bitorder="little")
        return np.concatenate([nibbles, top_bits], axis=-1)

    def unpack(self, packed: NDArray[Any]) -> NDArray[Any]:
        if self.bits == 8:
            return packed
        half = self.group_size // 2
        pairs = packed[..., :half].astype("<u2", order="C")
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        if self.bits == 5:
            top_bits = np.unpackbits(packed[..., half:], -1, bitorder="little")
            codes |= top_bits.take(_TOP_BIT_ORDER, -1) << 4
        return codes

    def dequantize(self, codes: NDArray[Any], scales: NDArray[Any], columns: int) -> NDArray[Any]:
        """Float32 rows, from unpacked codes [rows, groups, group_size]."""
        weights = codes.astype(np.float32)
        weights -= self.zero_point
        weights *= scales.astype(np.float32)[..., None]
        return weights.reshape(len(weights), -1)[:, :columns]


FORMATS: dict[str, WeightFormat] = {
    entry.name: entry
    for entry in (
        WeightFormat("int4", 4, "float16", 32, ("rows", "tiles")),
        # ONNX Runtime's MatMulNBits, which reads rows, lacks 5 bits.
        WeightFormat("int5", 5, "float16", 32, ("tiles",)),
        WeightFormat("int8", 8, "float16", 32, ("rows", "tiles")),
        WeightFormat("fp16", 16, "float16"),
        WeightFormat("fp32", 32, "float32"),
    )
}


def quantized_formats(layout: Layout) -> list[WeightFormat]:
    """Those that the layout can hold, the narrowest first."""
    return [entry for entry in FORMATS.values() if entry.quantized and layout in entry.layouts]


def packed_format(group_bytes: int) -> WeightFormat:
    """The format of a graph's packed codes, which their shape gives away."""
    return next(f for f in FORMATS.values() if f.quantized and f.group_bytes == group_bytes)
