"""A model's tensors, read a slice at a time so that memory does not grow with the model."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor, nn

from edgellm.bundle.formats import TILE_ROWS
from edgellm.models.layers.weighted import Matrix

_SLICE_VALUES = 1 << 20


class Weights(Protocol):
    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Those rows of one of the model's tensors, in float32."""


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def matrices(model: nn.Module) -> dict[str, Matrix]:
    """The modules with a weight that can be quantized, by that weight's name."""
    return {f"{path}.weight": m for path, m in model.named_modules() if isinstance(m, Matrix)}


def row_slices(tensor: Tensor, values: int = _SLICE_VALUES) -> Iterator[tuple[int, int]]:
    rows = len(tensor)
    step = max(1, values * rows // tensor.numel() // TILE_ROWS) * TILE_ROWS
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
