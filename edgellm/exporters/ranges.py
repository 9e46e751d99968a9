"""Which products can run in float16, from the values that they meet on real text."""

from typing import Any

import torch

from edgellm.checkpoints.source import SourceModel
from edgellm.models.reference.packing import pack
from edgellm.models.reference.streaming import Streamed, StreamingMode
from edgellm.models.step import empty_state
from edgellm.progress import progress
from edgellm.quant.calibration.passages import choose_passages

_PASSAGES = 2
_WANTED_AT_EACH_END = 16  # the largest values come at a sequence's start
# Other text may go this much higher. Below the least, float16 starts to lose its precision.
_MOST, _LEAST = torch.finfo(torch.float16).max / 16, 2.0**-7


class _Peaks(StreamingMode):
    def __init__(self, weights: Streamed) -> None:
        super().__init__(weights)
        self.fits: dict[str, bool] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = super().__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.edgellm.linear.default and (name := self.weights.names.get(id(args[1]))):
            fits = all(_LEAST <= values.abs().max() <= _MOST for values in (args[0], y))
            self.fits[name] = self.fits.get(name, True) and fits
        return y


def fp16_matmuls(source_model: SourceModel) -> tuple[str, ...]:
    """By the names of their weights."""
    peaks = _Peaks(Streamed(source_model.model, source_model.weights))
    with progress("Measuring ranges", _PASSAGES, "passage") as bar:
        for ids in choose_passages(source_model, None).ids[:_PASSAGES]:
            rows = torch.arange(len(ids))
            tokens, step = pack(source_model.model, [ids])
            step.state.update(empty_state(source_model.model.state_specs("float32"), 1, len(ids)))
            wanted = torch.cat([rows[:_WANTED_AT_EACH_END], rows[-_WANTED_AT_EACH_END:]]).unique()
            with torch.no_grad(), peaks:
                peaks.weights.call(tokens, step, wanted)
            bar.update()
    return tuple(name for name, fits in peaks.fits.items() if fits)
