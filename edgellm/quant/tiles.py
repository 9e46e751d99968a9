"""The layout that the CPU kernels read: tiles of 16 rows by one block, four bytes at a time.

It only moves whole bytes of MatMulNBits' layout, so a function body undoes it with one Transpose.
"""

from torch import Tensor
from torch.nn import functional

from edgellm.bundle.manifest import BLOCK, TILE_ROWS
from edgellm.quant.blocks import Blocks


def tiled_shapes(shape: tuple[int, ...], bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the scales."""
    rows, columns = shape
    tiles, blocks = -(-rows // TILE_ROWS), -(-columns // BLOCK)
    return (tiles, blocks, bits, TILE_ROWS, 4), (tiles, blocks, TILE_ROWS)


def to_tiles(blocks: Blocks) -> tuple[Tensor, Tensor]:
    codes, spare_rows = blocks.packed(), -len(blocks.codes) % TILE_ROWS
    codes = functional.pad(codes, (0, 0, 0, 0, 0, spare_rows))
    scales = functional.pad(blocks.scales, (0, 0, 0, spare_rows))
    codes = codes.unflatten(2, (-1, 4)).unflatten(0, (-1, TILE_ROWS)).permute(0, 2, 3, 1, 4)
    return codes.contiguous(), scales.unflatten(0, (-1, TILE_ROWS)).mT.contiguous()


def from_tiles(codes: Tensor, scales: Tensor) -> Blocks:
    packed = codes.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
    return Blocks.unpacked(packed, scales.mT.flatten(0, 1))
