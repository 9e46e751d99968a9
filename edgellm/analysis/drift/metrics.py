"""Comparing two models' logits token by token, and how far the averages can be trusted."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.runtime.sampling.sampler import log_softmax

# One row for each token. KL and losses are in nats; `top` is the most likely next token.
Scores = NDArray[Any]
_FIELDS = [(name, "f8") for name in ("kl", "loss", "reference_loss")]
_FIELDS += [(name, "i8") for name in ("top", "reference_top")]

_RESAMPLES = 1000
# Student's t for a 95% interval, by the number of passages.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45}
_RUN_TOKENS = 32
_POSITION_EDGES = (0, 4, 16, 64, 128, 256, 384, 512)


@dataclass(frozen=True)
class Band:
    """The tokens at positions from `first` to `last`, in all passages."""

    first: int
    last: int
    tokens: int
    mean_kl: float
    same_top_token: float


def score(
    logits: NDArray[np.float32], reference: NDArray[np.float32], targets: Sequence[int]
) -> Scores:
    rows = []
    # A row at a time, so that float64 copies stay small whatever the vocabulary.
    for row, reference_row, target in zip(logits, reference, targets, strict=True):
        ours, theirs = (log_softmax(x.astype(np.float64)) for x in (row, reference_row))
        kl = max(0.0, float((np.exp(theirs) * (theirs - ours)).sum()))
        rows.append((kl, -ours[target], -theirs[target], row.argmax(), reference_row.argmax()))
    return np.array(rows, _FIELDS)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))


def figures(passages: list[Scores]) -> dict[str, float]:
    scores = np.concatenate(passages)
    return {
        "mean_kl": float(scores["kl"].mean()),
        "p99_kl": float(np.quantile(scores["kl"], 0.99)),
        "same_top_token": float((scores["top"] == scores["reference_top"]).mean()),
        "perplexity": _exp(scores["loss"].mean()),
        "reference_perplexity": _exp(scores["reference_loss"].mean()),
        "perplexity_ratio": _exp((scores["loss"] - scores["reference_loss"]).mean()),
    }


def intervals(passages: list[Scores]) -> dict[str, tuple[float, float]]:
    """95% intervals, or none for too little text.

    Neighbouring tokens drift alike, so whole passages are resampled. With too few for a bootstrap,
    runs of tokens are resampled, and a jackknife adds how much the passages differ.
    """
    if len(passages) > max(_T):
        return _bootstrap(passages)
    runs = [p[at : at + _RUN_TOKENS] for p in passages for at in range(0, len(p), _RUN_TOKENS)]
    within = _bootstrap(runs)
    if len(passages) < 2:
        return within
    return {
        name: (min(low, within[name][0]), max(high, within[name][1]))
        for name, (low, high) in _jackknife(passages).items()
    }


def _jackknife(passages: list[Scores]) -> dict[str, tuple[float, float]]:
    """On a logarithmic scale, since no figure can be negative."""
    count = len(passages)
    bounds = {}
    without_one = [figures(passages[:i] + passages[i + 1 :]) for i in range(count)]
    for name, value in figures(passages).items():
        logs = np.log([max(sample[name], 1e-30) for sample in without_one])
        factor = _exp(_T[count] * math.sqrt(count - 1) * float(logs.std()))
        most = 1 if name == "same_top_token" else sys.float_info.max
        least = 1 if name.endswith("perplexity") else 0
        bounds[name] = max(value / factor, least), min(value * factor, most)
    return bounds


def _bootstrap(units: list[Scores]) -> dict[str, tuple[float, float]]:
    if len(units) < 2:
        return {}
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(units), size=len(units)) for _ in range(_RESAMPLES))
    rows = [np.arange(*ends) for ends in pairwise(np.cumsum([0, *map(len, units)]))]
    scores = np.concatenate(units)
    samples = [figures([scores[np.concatenate([rows[i] for i in draw])]]) for draw in draws]
    bounds = {name: np.quantile([s[name] for s in samples], [0.025, 0.975]) for name in samples[0]}
    return {name: (float(low), float(high)) for name, (low, high) in bounds.items()}


def by_position(passages: list[Scores]) -> list[Band]:
    bands = []
    for first, end in pairwise(_POSITION_EDGES):
        parts = [passage[first:end] for passage in passages]
        if longest := max(map(len, parts)):
            found, tokens = figures(parts), sum(map(len, parts))
            last = first + longest - 1
            bands.append(Band(first, last, tokens, found["mean_kl"], found["same_top_token"]))
    return bands
