"""Whether each part of an export is as close to Torch as its quantization allows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from edgellm.errors import EdgellmError
from edgellm.exporters.self_check.forced import Part, run_forced
from edgellm.models.language_model import LanguageModel

_FLOAT_TOLERANCE = 1e-3  # for sums in another order
_FLOAT_RESOLUTION = 1e-6  # of a residual stream, which can be far larger than what a layer adds
_NOISE_FACTOR = 2
# A token on the edge of becoming an attention sink magnifies noise. A layer may have one such.
_OUTLIER_FACTOR = 8
_TIE_FACTOR = 5


@dataclass(frozen=True)
class Check:
    """The first part that is past its limit, or else the one that is nearest to it.

    `error` and `tolerance` are relative to what that part adds to its input, at its worst token.
    """

    error: float
    tolerance: float
    part: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        figures = f"{self.part} differs by {_percent(self.error)}"
        figures += f", where the limit is {_percent(self.tolerance)}"
        if self.passed:
            return f"passed: every layer matches Torch. Nearest to its limit, {figures}"
        return figures if math.isfinite(self.error) else f"{self.part} has no valid output"

    def enforced(self) -> "Check":
        if not self.passed:
            raise EdgellmError(
                f"The self-check failed, because the export does not match Torch: {self}. "
                "Nothing was written; please report this."
            )
        return self


def _percent(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.2g}'):.6f}".rstrip("0").rstrip(".") + "%"


def judge(
    model: LanguageModel,
    exported: Mapping[str, Tensor],
    run_exact: Callable[[], Tensor],
    run_quantized: Callable[[], Tensor] | None,
) -> Check:
    """`run_quantized` also quantizes activations and KV as the export does, if it does."""
    exact = run_forced(model, exported, run_exact)
    quantized = run_forced(model, exported, run_quantized) if run_quantized else exact
    checks = [
        Check(*_compare(exported.get(a.name), a, b, model.chunk_dependent), a.label)
        for a, b in zip(exact, quantized, strict=True)
    ]
    failed = (check for check in checks if not check.passed)
    return next(failed, max(checks, key=lambda check: check.error / check.tolerance))


def _compare(
    actual: Tensor | None, exact: Part, quantized: Part, chunk_dependent: bool
) -> tuple[float, float]:
    """The error and the limit of the part's worst token."""
    if actual is None or actual.shape != exact.output.shape or not actual.isfinite().all():
        return math.inf, _FLOAT_TOLERANCE
    expected = exact.output
    if exact.input is None:
        scale = _norms(expected - expected.mean()).mean().expand(len(expected))
    else:
        scale = _norms(expected - exact.input)
    floor = _FLOAT_RESOLUTION / _FLOAT_TOLERANCE * _norms(expected)
    scale = scale.maximum(floor).clamp(min=1e-30)
    errors = _norms(actual - expected).minimum(_norms(actual - quantized.output)) / scale
    noise = _norms(quantized.output - expected) / scale
    # One token's noise is a single draw, which may happen to be small.
    noise = noise.clamp(min=noise.median())
    limits = _FLOAT_TOLERANCE + _NOISE_FACTOR * noise
    tied = _near_ties(exact, quantized)
    if exact.choices.joint or (chunk_dependent and tied.any()):
        tied[:] = True
    # Near ties excuse at most half of the tokens, since a fault would show in the others too.
    ratios = errors / limits
    errors = errors.masked_fill(tied & (ratios > ratios.median()), 0)
    outlier = (errors / limits).argmax()
    limits[outlier] = _FLOAT_TOLERANCE + _OUTLIER_FACTOR * noise[outlier]
    worst = (errors / limits).argmax()
    return float(errors[worst]), float(limits[worst])


def _near_ties(exact: Part, quantized: Part) -> Tensor:
    """The tokens whose router may rightly choose another expert than Torch's."""
    tied = torch.zeros(len(exact.output), dtype=torch.bool)
    for (scores, k), (noisy, _) in zip(exact.choices.top_k, quantized.choices.top_k, strict=True):
        if k < scores.shape[1]:
            boundary = scores.topk(k + 1).indices[:, k - 1 :]
            gap, noisy_gap = (-x.gather(1, boundary).diff()[:, 0] for x in (scores, noisy))
            noise = (noisy_gap - gap).abs()
            noise = noise.clamp(min=noise.square().mean().sqrt())
            tied |= gap <= _TIE_FACTOR * noise + _FLOAT_TOLERANCE * scores.std(1)
    return tied


def _norms(x: Tensor) -> Tensor:
    return x.flatten(1).norm(dim=1)
