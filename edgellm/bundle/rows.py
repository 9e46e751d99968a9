"""Reading tensors from the weights file without mapping it, so that they cost no memory."""

import math
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgellm.bundle.folder import damaged
from edgellm.bundle.manifest import BITS, BLOCK, FLOATS, StoredTensor

Runs = Iterable[tuple[int, int]]  # each a start and a stop


def row_shapes(shape: tuple[int, ...], bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the scales, for integers in the `rows` layout."""
    rows, blocks = shape[0], -(-shape[-1] // BLOCK)
    return (rows, blocks, BLOCK * bits // 8), (rows, blocks)


class WeightsReader:
    def __init__(self, path: Path) -> None:
        # Opened once, since an export may replace the folder.
        self._descriptor = os.open(path, os.O_RDONLY)
        self._path, self._size = path, os.fstat(self._descriptor).st_size
        weakref.finalize(self, os.close, self._descriptor)

    def rows(self, stored: StoredTensor, runs: Runs) -> NDArray[np.float32]:
        """Rows of a tensor in the `rows` layout."""
        if stored.format in FLOATS:
            values = self.read(stored.offset, FLOATS[stored.format], stored.shape, runs)
            return values.astype(np.float32, copy=False)
        runs, bits = list(runs), BITS[stored.format]
        codes_shape, scales_shape = row_shapes(stored.shape, bits)
        codes = self.read(stored.offset, np.uint8, codes_shape, runs)
        scales = self.read(stored.scales_offset or 0, np.float16, scales_shape, runs)
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=3).reshape(*scales.shape, BLOCK)
        values = codes.astype(np.float32)
        values -= 2 ** (bits - 1)
        values *= scales.astype(np.float32)[..., None]
        return np.ascontiguousarray(values.reshape(len(values), -1)[:, : stored.shape[-1]])

    def read(
        self, offset: int, dtype: DTypeLike, shape: tuple[int, ...], runs: Runs
    ) -> NDArray[Any]:
        """Runs of the first axis of the array at `offset`."""
        row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        content = bytearray()
        for start, stop in runs:
            if not 0 <= start <= stop <= shape[0] or offset + stop * row_bytes > self._size:
                raise damaged(self._path.parent, f"a tensor lies outside {self._path.name}")
            size = (stop - start) * row_bytes
            piece = os.pread(self._descriptor, size, offset + start * row_bytes)
            if len(piece) != size:
                raise damaged(self._path.parent, f"{self._path.name} was cut short while in use")
            content += piece
        return np.frombuffer(content, dtype).reshape(-1, *shape[1:])
