"""The weights that Torch is given, chosen so that a fault in the weights file cannot hide."""

from pathlib import Path

from torch import Tensor

from edgellm.bundle.manifest import BITS, Method, StoredTensor
from edgellm.exporters.self_check.verdict import Check
from edgellm.models.weights import Weights
from edgellm.quant.blocks import blocked
from edgellm.quant.weights_file import BundleWeights

# Errors are shares of the source's norm. Zeros would be off by 1, and other rows by about 1.4.
_ROUNDING_ERROR = 12  # times 2^-bits
_GPTQ_ERROR = 0.9  # it moves weights far where that keeps the outputs close
_HALF_BITS = 11
_NEGLIGIBLE = 1e-3  # float16 scales cannot follow weights much smaller than this


class AuditedWeights:
    """Float32 tensors come from the source. The others come from the export, and are compared with
    the source's as they are read, 32 rows at a time."""

    def __init__(
        self, source: Weights, path: Path, plan: dict[str, StoredTensor], method: Method | None
    ) -> None:
        self._calibrated = method == "gptq"
        self._source, self._stored, self._plan = source, BundleWeights(path, plan), plan
        self._checks: dict[tuple[str, int, int], Check] = {}

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        if (stored_as := self._plan[name].format) == "fp32":
            return self._source.rows(name, start, stop)
        rows = self._stored.rows(name, start, stop)
        if (name, start, stop) not in self._checks:
            source = self._source.rows(name, start, stop)
            norms = _norms(source).clamp(min=_NEGLIGIBLE * source.shape[1] ** 0.5)
            error = float((_norms(rows - source) / norms).max())
            bits = BITS.get(stored_as, _HALF_BITS)
            limit = _GPTQ_ERROR if self._calibrated else _ROUNDING_ERROR / 2**bits
            self._checks[name, start, stop] = Check(error, limit, f"the tensor {name}")
        return rows

    def or_failure(self, check: Check) -> Check:
        """The first tensor that is not the source's, if there is one, or else `check`."""
        return next((found for found in self._checks.values() if not found.passed), check)


def _norms(rows: Tensor) -> Tensor:
    return blocked(rows.norm(dim=1)[None]).norm(dim=2)
