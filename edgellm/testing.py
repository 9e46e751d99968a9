"""Assertions for your own test suite."""

from os import PathLike
from typing import Any

from edgellm.analysis.drift.report import Drift, TaskDrift
from edgellm.api import Location, measure_drift
from edgellm.errors import EdgellmError


def assert_drift(
    bundle: Location,
    reference: Location | None = None,
    text: str | PathLike[str] | None = None,
    *,
    max_kl: float | None = None,
    min_same_top_token: float | None = None,
    min_agreement: float | None = None,
    **options: Any,
) -> Drift | TaskDrift:
    """Fail, naming the layer most to blame, if a bundle has drifted past a limit.

    `max_kl` is a mean in nats, and `min_same_top_token` a share from 0 to 1. `min_agreement` is
    that limit on an encoder's main metric. The other arguments are those of `measure_drift`.
    """
    __tracebackhide__ = True
    least = min_same_top_token if min_agreement is None else min_agreement
    if max_kl is None and least is None:
        raise EdgellmError(
            "assert_drift needs a limit. Give max_kl, min_same_top_token or min_agreement."
        )
    drift = measure_drift(bundle, reference, text, **options)
    if breaches := drift.breaches(max_kl, least):
        raise AssertionError(
            f"{drift.bundle} has drifted from {drift.reference}. {' '.join(breaches)}"
        )
    return drift
