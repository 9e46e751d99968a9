"""FP8 and FP4 checkpoints, in which a matrix has a scale for each block of its values."""

import re
from typing import Any

import torch
from torch import Tensor

from edgellm.checkpoints.shards import Index, Shards
from edgellm.errors import EdgellmError
from edgellm.models.unsupported import fp8_block_size

_SCALE = re.compile(r"(.*)\.(scale|weight_scale_inv)")
_FP4_BLOCK = 32
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP4 = torch.cat([_MAGNITUDES, -_MAGNITUDES])  # by code; a byte's low nibble comes first


class BlockScaled:
    """Dequantizes as it reads. The scales are not among its tensors."""

    def __init__(self, shards: Shards, quantization: dict[str, Any]) -> None:
        self._shards = shards
        self.shapes = dict(shards.shapes)
        self._scales: dict[str, tuple[str, tuple[int, int]]] = {}
        for key in shards.shapes:
            match = _SCALE.fullmatch(key)
            if not match or len(shape := self.shapes.get(weight := f"{match[1]}.weight", ())) != 2:
                continue
            rows, columns = shape
            block = fp8_block_size(quantization)
            if not shards.stored(weight, slice(1)).is_floating_point():
                block, columns = (1, _FP4_BLOCK), 2 * columns
            if self.shapes.pop(key) != (-(-rows // block[0]), -(-columns // block[1])):
                raise EdgellmError(
                    f"{key} lacks a scale for each {block[0]} by {block[1]} block of {weight}. "
                    "Use the config that was saved with these weights."
                )
            self.shapes[weight] = (rows, columns)
            self._scales[weight] = (key, block)

    def read(self, key: str, index: Index) -> Tensor:
        if key not in self._scales:
            return self._shards.read(key, index)
        (rows,) = index if isinstance(index, tuple) else (index,)
        assert isinstance(rows, slice)
        count, columns = self.shapes[key]
        name, (height, width) = self._scales[key]
        start, stop, _ = rows.indices(count)
        codes = self._shards.stored(key, rows)
        if not codes.is_floating_point():
            codes = codes.view(torch.uint8).int()
            codes = _FP4[torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)]
        scales = self._shards.stored(name, slice(start // height, -(-stop // height)))
        # A byte is an exponent, whether or not its type says so.
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales[torch.arange(start, stop) // height - start // height]
        return codes.float() * scales.repeat_interleave(width, dim=1)[:, :columns]
