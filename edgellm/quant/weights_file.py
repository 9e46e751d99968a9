"""Writing a model's tensors to a bundle's weights file, and reading them back into Torch."""

import math
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from edgellm.bundle.formats import FORMATS, TILE_ROWS, Formats, Layout, quantized_formats
from edgellm.bundle.manifest import Precision, StoredTensor
from edgellm.bundle.rows import WeightsReader
from edgellm.errors import EdgellmError
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import Blocks, round_to_nearest
from edgellm.quant.tiles import from_tiles, to_tiles

Plan = dict[str, StoredTensor]

_ALIGNMENT = 64  # a cache line


class WeightLayout:
    """What a target asks of its weights file."""

    def tiled(self, model: nn.Module, formats: Formats) -> set[str]:
        """The matrices that are stored in tiles, if they are quantized. The others are in rows."""
        return {name for name, matrix in matrices(model).items() if not matrix.on_host}

    def fixed_formats(self, model: nn.Module, formats: Formats) -> set[str]:
        """The matrices that calibration may not widen."""
        return set()

    def header_bytes(self, model: nn.Module) -> int:
        """The room to leave before the first tensor."""
        return 0


@runtime_checkable
class QuantizedWeights(Protocol):
    """A weight source whose codes and scales are copied as they are, and not quantized again."""

    def blocks(self, name: str, start: int, stop: int) -> Blocks | None:
        """Those rows, or None for a tensor of floats."""


def rtn_formats(model: nn.Module, precision: Precision) -> Formats:
    return {
        name: "int8" if precision == "int4" and module.sensitive else precision
        for name, module in matrices(model).items()
    }


def stored_bytes(stored: StoredTensor) -> tuple[int, int]:
    return FORMATS[stored.format].sizes(stored.shape, stored.layout)


def file_bytes(plan: Plan) -> int:
    last = next(reversed(plan.values()))
    values, scales = stored_bytes(last)
    return last.scales_offset + scales if last.scales_offset else last.offset + values


def plan_tensors(model: nn.Module, formats: Formats, target: WeightLayout) -> Plan:
    """Each tensor's place. All but the matrices stay in fp32: they are small and sensitive."""
    plan = {}
    end = target.header_bytes(model)
    tiled = target.tiled(model, formats)

    def place(size: int) -> int:
        nonlocal end
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + size
        return start

    for name, tensor in tensors(model).items():
        format = FORMATS[formats.get(name, "fp32")]
        layout: Layout = "tiles" if format.quantized and name in tiled else "rows"
        if layout not in format.layouts:  # more bits hold the same values
            format = next(wider for wider in quantized_formats(layout) if wider.bits > format.bits)
        shape = tuple(tensor.shape)
        values, scales = format.sizes(shape, layout)
        offsets = place(values), place(scales) if scales else None
        plan[name] = StoredTensor(shape, format.name, layout, *offsets)
    return plan


def write_weights(path: Path, model: nn.Module, weights: Weights, plan: Plan) -> None:
    named = tensors(model)
    total = sum(tensor.numel() for tensor in named.values())
    with path.open("wb") as file, progress("Writing weights", total, " weights") as bar:
        for name, stored in plan.items():
            for start, stop in row_slices(named[name]):
                _write_rows(file, weights, name, stored, start, stop)
                bar.update(named[name][start:stop].numel())


def _write_rows(
    file: BinaryIO, weights: Weights, name: str, stored: StoredTensor, start: int, stop: int
) -> None:
    format = FORMATS[stored.format]
    if format.quantized:
        given = weights.blocks(name, start, stop) if isinstance(weights, QuantizedWeights) else None
        blocks = given or round_to_nearest(finite_rows(weights, name, start, stop), format)
        return write_blocks(file, name, stored, start, blocks.widened(format))
    rows = finite_rows(weights, name, start, stop).to(getattr(torch, format.dtype))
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
        codes, scales = to_tiles(rows)
        start //= TILE_ROWS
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
    """The values that a bundle computes with, after quantization."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self._tensors = plan
        self._reader = WeightsReader(path)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        stored = self._tensors[name]
        if blocks := self.blocks(name, start, stop):
            return blocks.values(stored.shape[1])
        return torch.from_numpy(self._reader.rows(stored, [(start, stop)]))

    def blocks(self, name: str, start: int, stop: int) -> Blocks | None:
        stored = self._tensors[name]
        if not (format := FORMATS[stored.format]).quantized:
            return None
        tiled = stored.layout == "tiles"
        height = TILE_ROWS if tiled else 1
        parts = self._reader.packed(stored, [(start // height, -(-stop // height))])
        packed, scales = map(torch.from_numpy, parts)
        if tiled:
            packed, scales = from_tiles(packed, scales)
        rows = slice(start % height, start % height + stop - start)
        return Blocks(torch.from_numpy(format.unpack(packed[rows].numpy())), scales[rows], format)
