"""The layout that the CPU kernels read: tiles of 16 rows by one group, four bytes at a time.

It only moves whole bytes of MatMulNBits' layout, so an ONNX fallback undoes it with one Transpose.
"""

from torch import Tensor
from torch.nn import functional

from edgellm.bundle.formats import TILE_ROWS
from edgellm.quant.blocks import Blocks


def to_tiles(blocks: Blocks) -> tuple[Tensor, Tensor]:
    spare_rows = -len(blocks.codes) % TILE_ROWS
    codes = functional.pad(blocks.packed(), (0, 0, 0, 0, 0, spare_rows))
    scales = functional.pad(blocks.scales, (0, 0, 0, spare_rows))
    codes = codes.unflatten(2, (-1, 4)).unflatten(0, (-1, TILE_ROWS)).permute(0, 2, 3, 1, 4)
    return codes.contiguous(), scales.unflatten(0, (-1, TILE_ROWS)).mT.contiguous()


def from_tiles(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The packed codes and the scales, in the `rows` layout."""
    return codes.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1), scales.mT.flatten(0, 1)
