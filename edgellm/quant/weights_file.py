"""Writing a model's tensors to a bundle's weights file, and reading them back into Torch."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edgellm.bundle.folder import Bundle, damaged
from edgellm.bundle.manifest import (
    WEIGHTS,
    Precision,
    StoredTensor,
)
from edgellm.errors import EdgellmError
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import BITS, round_to_nearest
from edgellm.quant.tiles import TILE_ROWS, from_tiles, tiled_shapes, to_tiles

FLOATS: dict[str, np.dtype] = {"fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16)}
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
            offset = place(tensor.numel() * FLOATS[chosen].itemsize)
            stored[name] = StoredTensor(shape, chosen, "rows", offset)
        else:
            codes, scales = map(math.prod, tiled_shapes(shape, BITS[chosen]))
            stored[name] = StoredTensor(shape, chosen, "tiles", place(codes), place(2 * scales))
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
                for index, piece in enumerate(_encode(name, rows, stored.format)):
                    file.seek(offsets[index])
                    offsets[index] += file.write(piece.contiguous().numpy().data)
                bar.update(rows.numel())


def _encode(name: str, rows: Tensor, chosen: Precision) -> tuple[Tensor, ...]:
    if not rows.isfinite().all():
        raise EdgellmError(f"{name} holds NaN or infinity, so the checkpoint is damaged.")
    if chosen == "fp32":
        return (rows,)
    pieces = (rows.half(),) if chosen == "fp16" else to_tiles(round_to_nearest(rows, BITS[chosen]))
    if not pieces[-1].isfinite().all():
        raise EdgellmError(f"{name} holds values too large for {chosen}. Export it in fp32.")
    return pieces


class BundleWeights:
    """The values that a bundle computes with, rounding included."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        stored = self._bundle.manifest.tensors[name]
        if stored.format in FLOATS:
            return self._read(
                stored.offset, FLOATS[stored.format], stored.shape, start, stop
            ).float()
        codes_shape, scales_shape = tiled_shapes(stored.shape, BITS[stored.format])
        first, last = start // TILE_ROWS, -(-stop // TILE_ROWS)
        codes = self._read(stored.offset, np.dtype(np.uint8), codes_shape, first, last)
        scales = self._read(stored.scales_offset or 0, FLOATS["fp16"], scales_shape, first, last)
        skipped = first * TILE_ROWS
        return from_tiles(codes, scales).values(stored.shape[1])[start - skipped : stop - skipped]

    def _read(
        self, offset: int, dtype: np.dtype, shape: tuple[int, ...], start: int, stop: int
    ) -> Tensor:
        row = math.prod(shape[1:])
        offset, count = offset + start * row * dtype.itemsize, (stop - start) * row
        if offset + count * dtype.itemsize > self._bundle.manifest.files[WEIGHTS].size:
            raise damaged(self._bundle.folder, f"a tensor lies outside {WEIGHTS}")
        values = np.fromfile(self._bundle.folder / WEIGHTS, dtype, count, offset=offset)
        return torch.from_numpy(values).reshape(stop - start, *shape[1:])
