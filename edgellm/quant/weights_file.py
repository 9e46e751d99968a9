"""Writing a model's tensors to a bundle's weights file, and reading them back into Torch."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from edgellm.bundle.manifest import BITS, FLOATS, TILE_ROWS, Format, Precision, StoredTensor
from edgellm.bundle.rows import WeightsReader, row_shapes
from edgellm.errors import EdgellmError
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import Blocks, round_to_nearest
from edgellm.quant.tiles import from_tiles, tiled_shapes, to_tiles

_ALIGNMENT = 64  # a cache line


def plain_formats(model: nn.Module, precision: Precision) -> dict[str, Format]:
    return {
        name: "int8" if precision == "int4" and module.sensitive else precision
        for name, module in matrices(model).items()
    }


def stored_bytes(stored: StoredTensor) -> tuple[int, int]:
    """Of its values or codes, and of its scales."""
    if stored.format in FLOATS:
        return math.prod(stored.shape) * np.dtype(FLOATS[stored.format]).itemsize, 0
    shapes = tiled_shapes if stored.layout == "tiles" else row_shapes
    codes, scales = shapes(stored.shape, BITS[stored.format])
    return math.prod(codes), 2 * math.prod(scales)


def file_bytes(plan: dict[str, StoredTensor]) -> int:
    last = next(reversed(plan.values()))
    values, scales = stored_bytes(last)
    return last.scales_offset + scales if last.scales_offset else last.offset + values


def plan_tensors(model: nn.Module, formats: dict[str, Format]) -> dict[str, StoredTensor]:
    """Each tensor's place. All but the matrices stay in fp32: they are small and sensitive."""
    stored, end, quantizable = {}, 0, matrices(model)

    def place(size: int) -> int:
        nonlocal end
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + size
        return start

    for name, tensor in tensors(model).items():
        chosen = formats.get(name, "fp32")
        # A row of a host table is one read from disk.
        tiled = chosen in BITS and not quantizable[name].on_host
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
                rows = finite_rows(weights, name, start, stop)
                if stored.format in BITS:
                    write_blocks(
                        file, name, stored, start, round_to_nearest(rows, BITS[stored.format])
                    )
                else:
                    floats = rows.half() if stored.format == "fp16" else rows
                    _check_range(name, stored, floats)
                    _write_at(file, stored.offset, start, floats)
                bar.update(rows.numel())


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

    def __init__(self, folder: Path, plan: dict[str, StoredTensor]) -> None:
        self._tensors, self._reader = plan, WeightsReader(folder)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        stored = self._tensors[name]
        if stored.layout == "rows":
            return torch.from_numpy(self._reader.rows(stored, [(start, stop)]))
        codes_shape, scales_shape = tiled_shapes(stored.shape, BITS[stored.format])
        tiles = [(start // TILE_ROWS, -(-stop // TILE_ROWS))]
        codes = self._reader.read(stored.offset, np.uint8, codes_shape, tiles)
        scales = self._reader.read(stored.scales_offset or 0, np.float16, scales_shape, tiles)
        values = from_tiles(torch.from_numpy(codes), torch.from_numpy(scales)).values(
            stored.shape[1]
        )
        return values[start % TILE_ROWS :][: stop - start]
