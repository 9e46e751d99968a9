"""What quantization needs to know of a target."""

from typing import Protocol

from torch import nn

from edgellm.bundle.formats import Formats


class WeightLayout(Protocol):
    """What a target asks of its weights file."""

    def tiled(self, model: nn.Module, formats: Formats) -> set[str]:
        """The matrices that are stored in tiles, if they are quantized. The others are in rows."""

    def fixed_formats(self, model: nn.Module, formats: Formats) -> set[str]:
        """The matrices that calibration may not widen."""

    def header_bytes(self, model: nn.Module) -> int:
        """The room to leave before the first tensor."""
