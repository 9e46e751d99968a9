"""Which matmuls can run in float16, from the values that they meet on real text."""

import torch
from torch import Tensor

from edgellm.checkpoints.source import SourceModel
from edgellm.models.layers.experts import ExpertMatrix
from edgellm.models.reference.packing import pack_sequence
from edgellm.models.reference.streaming import MatrixRows, Observer, WeightProvider
from edgellm.progress import progress
from edgellm.quant.calibration.passages import choose_passages

_PASSAGES = 2
_LOGITS_AT_EACH_END = 16  # the largest values come at a sequence's start
# Other text may go this much higher. Below the least, float16 starts to lose its precision.
_MOST, _LEAST = torch.finfo(torch.float16).max / 16, 2.0**-7


class _Ranges(Observer):
    def __init__(self) -> None:
        self.fits: dict[str, bool] = {}

    def after_matmul(self, rows: MatrixRows, x: Tensor, y: Tensor) -> None:
        fits = all(_LEAST <= values.abs().max() <= _MOST for values in (x, y))
        self.fits[rows.name] = self.fits.get(rows.name, True) and fits


def fp16_matmuls(source_model: SourceModel) -> tuple[str, ...]:
    """By the names of their weights. Those of experts are never among them."""
    provider = WeightProvider(source_model.model, source_model.weights)
    ranges = _Ranges()
    with progress("Measuring ranges", _PASSAGES, "passage") as bar, torch.no_grad():
        for ids in choose_passages(source_model, None).ids[:_PASSAGES]:
            rows = torch.arange(len(ids))
            ends = torch.cat([rows[:_LOGITS_AT_EACH_END], rows[-_LOGITS_AT_EACH_END:]]).unique()
            provider.run(*pack_sequence(provider.model, ids), ends, observer=ranges)
            bar.update()
    fitting = (name for name, fits in ranges.fits.items() if fits)
    return tuple(name for name in fitting if not isinstance(provider.matrices[name], ExpertMatrix))
