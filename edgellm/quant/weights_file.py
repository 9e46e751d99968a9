"""Writing a model's tensors to a bundle's weights file, and reading them back into Torch."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from edgellm.bundle.manifest import (
    BITS,
    FLOATS,
    TILE_ROWS,
    Format,
    Precision,
    StoredTensor,
    Target,
)
from edgellm.bundle.rows import WeightsReader, row_shapes
from edgellm.errors import EdgellmError
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import Blocks, round_to_nearest
from edgellm.quant.layouts import for_our_kernels
from edgellm.quant.tiles import from_tiles, tiled_shapes, to_tiles

_ALIGNMENT = 64  # a cache line
_HEADER_ENTRY = 128  # the most bytes that safetensors takes to describe a tensor, beside its name


def rtn_formats(model: nn.Module, precision: Precision) -> dict[str, Format]:
    return {
        name: "int8" if precision == "int4" and module.sensitive else precision
        for name, module in matrices(model).items()
    }


def stored_shapes(stored: StoredTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of an integer tensor's codes, and of its scales."""
    shapes = tiled_shapes if stored.layout == "tiles" else row_shapes
    return shapes(stored.shape, BITS[stored.format])


def stored_bytes(stored: StoredTensor) -> tuple[int, int]:
    """Of its values or codes, and of its scales."""
    if stored.format in FLOATS:
        return math.prod(stored.shape) * np.dtype(FLOATS[stored.format]).itemsize, 0
    codes, scales = stored_shapes(stored)
    return math.prod(codes), 2 * math.prod(scales)


def file_bytes(plan: dict[str, StoredTensor]) -> int:
    last = next(reversed(plan.values()))
    values, scales = stored_bytes(last)
    return last.scales_offset + scales if last.scales_offset else last.offset + values


def plan_tensors(
    model: nn.Module, formats: dict[str, Format], provider: Target
) -> dict[str, StoredTensor]:
    """Each tensor's place. All but the matrices stay in fp32: they are small and sensitive."""
    stored, end, ours = {}, 0, for_our_kernels(model, formats, provider)
    if provider == "iree":  # room to describe each tensor's codes and scales, and a gap before both
        end = sum(2 * len(name) + 4 * _HEADER_ENTRY for name in tensors(model))

    def place(size: int) -> int:
        nonlocal end
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + size
        return start

    for name, tensor in tensors(model).items():
        chosen = formats.get(name, "fp32")
        tiled = chosen in BITS and name in ours
        if chosen == "int5" and not tiled:
            chosen = "int8"  # MatMulNBits lacks 5 bits, and 8 hold the same values
        unplaced = StoredTensor(tuple(tensor.shape), chosen, "tiles" if tiled else "rows", 0)
        values, scales = stored_bytes(unplaced)
        offsets = {"offset": place(values), "scales_offset": place(scales) if scales else None}
        stored[name] = replace(unplaced, **offsets)
    return stored


def write_weights(
    path: Path, model: nn.Module, weights: Weights, plan: dict[str, StoredTensor]
) -> None:
    own = tensors(model)
    total = sum(tensor.numel() for tensor in own.values())
    with path.open("wb") as file, progress("Writing weights", total, " weights") as bar:
        for name, stored in plan.items():
            for start, stop in row_slices(own[name]):
                _write_rows(file, weights, name, stored, start, stop)
                bar.update(own[name][start:stop].numel())


def _write_rows(
    file: BinaryIO, weights: Weights, name: str, stored: StoredTensor, start: int, stop: int
) -> None:
    if stored.format in BITS:
        bits = BITS[stored.format]
        rounded = weights.blocks(name, start, stop) if isinstance(weights, BundleWeights) else None
        rounded = rounded or round_to_nearest(finite_rows(weights, name, start, stop), bits)
        return write_blocks(file, name, stored, start, rounded.widened(bits))
    rows = finite_rows(weights, name, start, stop)
    rows = rows.half() if stored.format == "fp16" else rows
    _check_range(name, stored, rows)
    _write_at(file, stored.offset, start, rows)


def finite_rows(weights: Weights, name: str, start: int, stop: int) -> Tensor:
    rows = weights.rows(name, start, stop)
    if not _finite(rows):
        raise EdgellmError(f"{name} holds NaN or infinity, so the checkpoint is damaged.")
    return rows


def write_blocks(file: BinaryIO, name: str, stored: StoredTensor, start: int, rows: Blocks) -> None:
    _check_range(name, stored, rows.scales)
    if stored.layout == "tiles":
        (codes, scales), start = to_tiles(rows), start // TILE_ROWS
    else:
        codes, scales = rows.packed(), rows.scales
    _write_at(file, stored.offset, start, codes)
    _write_at(file, stored.scales_offset or 0, start, scales)


def _write_at(file: BinaryIO, offset: int, start: int, part: Tensor) -> None:
    file.seek(offset + start * part[0].nbytes)
    file.write(part.contiguous().numpy().data)


def _check_range(name: str, stored: StoredTensor, values: Tensor) -> None:
    if not _finite(values):
        raise EdgellmError(f"{name} holds values too large for {stored.format}. Export it in fp32.")


def _finite(values: Tensor) -> bool:
    return all(math.isfinite(extreme) for extreme in values.aminmax())


class BundleWeights:
    """The values that a bundle computes with, rounding included."""

    def __init__(self, path: Path, plan: dict[str, StoredTensor]) -> None:
        self._tensors, self._reader = plan, WeightsReader(path)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        stored = self._tensors[name]
        if blocks := self.blocks(name, start, stop):
            return blocks.values(stored.shape[1])
        return torch.from_numpy(self._reader.rows(stored, [(start, stop)]))

    def blocks(self, name: str, start: int, stop: int) -> Blocks | None:
        """None for a tensor of floats."""
        stored = self._tensors[name]
        if stored.format not in BITS:
            return None
        height = TILE_ROWS if stored.layout == "tiles" else 1
        runs, (codes_shape, scales_shape) = (
            [(start // height, -(-stop // height))],
            stored_shapes(stored),
        )
        codes = self._reader.read(stored.offset, np.uint8, codes_shape, runs)
        scales = self._reader.read(stored.scales_offset or 0, np.float16, scales_shape, runs)
        read = from_tiles if stored.layout == "tiles" else Blocks.unpacked
        whole = read(torch.from_numpy(codes), torch.from_numpy(scales))
        own = slice(start % height, start % height + stop - start)
        return Blocks(whole.codes[own], whole.scales[own], whole.bits)
