"""The weights that Torch is given, chosen so that a fault in the weights file cannot hide."""

from pathlib import Path

from torch import Tensor

from edgellm.bundle.formats import FORMATS
from edgellm.bundle.manifest import Method
from edgellm.exporters.self_check.verdict import Check
from edgellm.models.weights import Weights
from edgellm.quant.blocks import blocked
from edgellm.quant.weights_file import BundleWeights, Plan

_FP16_STEP = 2.0**-10
_LEAST_PEAK = 1e-2  # a group of smaller weights has a subnormal float16 scale
_NEGLIGIBLE = 1e-3
_SCALE_ERROR = 1.25  # a scale is itself rounded
_GPTQ_TOLERANCE = 0.35


class AuditedWeights:
    """Float32 tensors come from the source. The others come from the export, and are compared with
    the source's as they are read."""

    def __init__(self, source: Weights, path: Path, plan: Plan, method: Method | None) -> None:
        self._calibrated = method == "gptq"
        self._source = source
        self._stored = BundleWeights(path, plan)
        self._plan = plan
        self._checks: dict[tuple[str, int, int], Check] = {}

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        if (format := FORMATS[self._plan[name].format]).bits == 32:
            return self._source.rows(name, start, stop)
        rows = self._stored.rows(name, start, stop)
        if (name, start, stop) not in self._checks:
            source = self._source.rows(name, start, stop)
            # Round-to-nearest moves no value by more than a step.
            step = 1 / format.zero_point if format.quantized else _FP16_STEP
            limit = _GPTQ_TOLERANCE if self._calibrated else _SCALE_ERROR * step
            error = (_lost_fraction if self._calibrated else _largest_change)(rows, source)
            self._checks[name, start, stop] = Check(error, limit, f"the tensor {name}")
        return rows

    def or_failure(self, check: Check) -> Check:
        """The first tensor that is not the source's, if there is one, or else `check`."""
        return next((found for found in self._checks.values() if not found.passed), check)


def _largest_change(rows: Tensor, source: Tensor) -> float:
    """Relative to the largest value in its group."""
    changes, peaks = (blocked(x).abs().amax(2) for x in (rows - source, source))
    return float((changes / peaks.clamp(min=_LEAST_PEAK)).max())


def _lost_fraction(rows: Tensor, source: Tensor) -> float:
    """How much of the source is missing, in the worst run of 32 rows or of 32 columns.

    GPTQ may move a weight far, but not along the source. A wrong order or scale does that.
    """
    lost = (source - rows) * source
    whole = source.square() + _NEGLIGIBLE**2
    sums = [[blocked(x.sum(axis)[None]).sum(2) for x in (lost, whole)] for axis in (0, 1)]
    return max(float((part / total).abs().max()) for part, total in sums)
