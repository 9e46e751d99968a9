"""Writing a model's tensors to a bundle's weights file, and reading them back into Torch."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import BITS, FLOATS, TILE_ROWS, Precision, StoredTensor
from edgellm.bundle.rows import WeightsReader, row_shapes
from edgellm.errors import EdgellmError
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import round_to_nearest
from edgellm.quant.tiles import from_tiles, tiled_shapes, to_tiles

_ALIGNMENT = 64  # a cache line


def plan_tensors(model: nn.Module, precision: Precision) -> dict[str, StoredTensor]:
    """Each tensor's format and place. Vectors stay in fp32: they are small and sensitive."""
    stored, end, quantizable = {}, 0, matrices(model)

    def place(size: int) -> int:
        nonlocal end
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + size
        return start

    for name, tensor in tensors(model).items():
        shape = tuple(tensor.shape)
        chosen: Precision = precision if name in quantizable else "fp32"
        if chosen == "int4" and quantizable[name].sensitive:
            chosen = "int8"
        if chosen in FLOATS:
            offset = place(tensor.numel() * np.dtype(FLOATS[chosen]).itemsize)
            stored[name] = StoredTensor(shape, chosen, "rows", offset)
        else:
            # A row of a host table is one read from disk.
            on_host = quantizable[name].on_host
            shapes = (row_shapes if on_host else tiled_shapes)(shape, BITS[chosen])
            codes, scales = place(math.prod(shapes[0])), place(2 * math.prod(shapes[1]))
            stored[name] = StoredTensor(
                shape, chosen, "rows" if on_host else "tiles", codes, scales
            )
    return stored


def write_weights(
    path: Path, model: nn.Module, weights: Weights, plan: dict[str, StoredTensor]
) -> None:
    own = tensors(model)
    total = sum(tensor.numel() for tensor in own.values())
    with path.open("wb") as file, progress("Writing weights", total, " weights") as bar:
        for name, stored in plan.items():
            offsets = [stored.offset, stored.scales_offset or 0]
            for start, stop in row_slices(own[name]):
                rows = weights.rows(name, start, stop)
                for index, piece in enumerate(_encode(name, rows, stored)):
                    file.seek(offsets[index])
                    offsets[index] += file.write(piece.contiguous().numpy().data)
                bar.update(rows.numel())


def _encode(name: str, rows: Tensor, stored: StoredTensor) -> tuple[Tensor, ...]:
    if not _finite(rows):
        raise EdgellmError(f"{name} holds NaN or infinity, so the checkpoint is damaged.")
    if stored.format == "fp32":
        return (rows,)
    pieces: tuple[Tensor, ...]
    if stored.format == "fp16":
        pieces = (rows.half(),)
    else:
        blocks = round_to_nearest(rows, BITS[stored.format])
        pieces = to_tiles(blocks) if stored.layout == "tiles" else (blocks.packed(), blocks.scales)
    if not _finite(pieces[-1]):
        raise EdgellmError(f"{name} holds values too large for {stored.format}. Export it in fp32.")
    return pieces


def _finite(values: Tensor) -> bool:
    return all(math.isfinite(extreme) for extreme in values.aminmax())


class BundleWeights:
    """The values that a bundle computes with, rounding included."""

    def __init__(self, bundle: Bundle) -> None:
        self._tensors, self._reader = bundle.manifest.tensors, WeightsReader(bundle)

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
