"""Reading tensors from the weights file without mapping it, so that they cost no memory."""

import math
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm import system
from edgellm.bundle.folder import damaged
from edgellm.bundle.formats import FORMATS, Shape
from edgellm.bundle.manifest import StoredTensor

Runs = Iterable[tuple[int, int]]  # each a start and a stop


class WeightsReader:
    def __init__(self, path: Path) -> None:
        # Opened once, since an export may replace the folder.
        self._descriptor = os.open(path, os.O_RDONLY)
        self._path = path
        self._size = os.fstat(self._descriptor).st_size
        weakref.finalize(self, os.close, self._descriptor)

    def rows(self, stored: StoredTensor, runs: Runs) -> NDArray[np.float32]:
        """Rows of a tensor in the `rows` layout."""
        format = FORMATS[stored.format]
        if not format.quantized:
            values = self._read(stored.offset, format.dtype, stored.shape, runs)
            return values.astype(np.float32, copy=False)
        codes, scales = self.packed(stored, runs)
        values = format.dequantize(format.unpack(codes), scales, stored.shape[-1])
        return np.ascontiguousarray(values)

    def packed(self, stored: StoredTensor, runs: Runs) -> tuple[NDArray[Any], NDArray[Any]]:
        """The codes and the scales of runs of rows, or of tiles, as they are stored."""
        format = FORMATS[stored.format]
        runs = list(runs)
        codes_shape, scales_shape = format.shapes(stored.shape, stored.layout)
        codes = self._read(stored.offset, "uint8", codes_shape, runs)
        return codes, self._read(stored.scales_offset or 0, format.dtype, scales_shape, runs)

    def _read(self, offset: int, dtype: str, shape: Shape, runs: Runs) -> NDArray[Any]:
        """Runs of the first axis of the array at `offset`."""
        row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        content = bytearray()
        for start, stop in runs:
            if not 0 <= start <= stop <= shape[0] or offset + stop * row_bytes > self._size:
                raise damaged(self._path.parent, f"a tensor lies outside {self._path.name}")
            size = (stop - start) * row_bytes
            piece = system.read_at(self._descriptor, offset + start * row_bytes, size)
            if len(piece) != size:
                raise damaged(self._path.parent, f"{self._path.name} was cut short while in use")
            content += piece
        return np.frombuffer(content, dtype).reshape(-1, *shape[1:])
