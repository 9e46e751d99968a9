"""Choosing the next token. The filters apply in the order that transformers uses."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.generation import FILTERS, Sampling
from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.engine import Ids, Logits
from edgellm.runtime.sampling.truncation import (
    TOP_H_CANDIDATES,
    has_cutoffs,
    top_h_count,
    truncated,
)

_GROUPS = 1024


def override(defaults: Sampling, options: dict[str, float | None]) -> Sampling:
    """`defaults` with each option that is not None in its place."""
    given = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in options.items()
        if value is not None
    }
    # A filter asks for sampling, even of a checkpoint that is greedy by default.
    if defaults.temperature == 0 and given.keys() & FILTERS:
        given.setdefault("temperature", 1.0)
    try:
        return msgspec.convert(msgspec.structs.asdict(defaults) | given, Sampling)
    except msgspec.ValidationError as error:
        raise EdgellmError(f"Bad sampling option: {str(error).replace('$.', '')}.") from error


class Sampler:
    def __init__(self, settings: Sampling, seed: int | None) -> None:
        self._settings = settings
        self._random = np.random.default_rng(
            seed if seed is None else whole_number("seed", seed, 0)
        )

    def sample(self, scores: Logits) -> int:
        """Penalties are a `LogitsProcessor`'s job, and come first."""
        settings, count = self._settings, self._settings.top_k
        if settings.temperature == 0:
            return int(scores.argmax())
        if settings.top_h:
            best = scores[_top_k(scores, min(TOP_H_CANDIDATES, len(scores)))]
            count = min(count or len(scores), top_h_count(self._weights(best), settings.top_h))
        if 0 < count < len(scores):
            ids = _top_k(scores, count)
            return int(ids[self._draw_filtered(self._weights(scores[ids]))])
        return self._draw_filtered(self._weights(scores))

    def _weights(self, scores: Logits) -> NDArray[np.float32]:
        weights = scores - scores.max()
        with np.errstate(over="ignore"):
            # Below this, float32 would round the temperature to zero.
            weights /= np.float32(max(self._settings.temperature, 1e-20))
        return np.exp(weights, out=weights)

    def _draw_filtered(self, weights: NDArray[np.float32]) -> int:
        settings = self._settings
        if has_cutoffs(settings):
            return self._draw(truncated(weights, settings))
        nucleus = settings.top_p * float(weights.sum())
        if settings.min_p:
            weights *= weights >= settings.min_p
        # Top-p by rejection, which needs no sort: a token is in if the likelier ones leave room.
        # One that is out rules out all less likely ones, so few draws are needed.
        while True:
            index = self._draw(weights)
            if settings.top_p == 1:
                return index
            weights *= weights > weights[index]
            if float(weights.sum()) < nucleus:
                return index

    def _draw(self, weights: NDArray[np.float32]) -> int:
        """An index, in proportion to its weight: first a group of them, then one in the group."""
        start = 0
        if len(weights) > _GROUPS:
            size = -(-len(weights) // _GROUPS)
            start = size * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), size)))
            weights = weights[start : start + size]
        totals = np.cumsum(weights, dtype=np.float64)
        return start + int(np.searchsorted(totals, self._random.random() * totals[-1], "right"))


def log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _top_k(logits: Logits, k: int) -> Ids:
    """The k best tokens and any that tie with the last."""
    # The k-th best of the groups' maxima is a cheap bound that leaves few tokens to partition.
    bound = -np.inf
    if k <= _GROUPS <= len(logits):
        maxima = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
        bound = np.partition(maxima, -k)[-k]
    ids = np.flatnonzero(logits >= bound)
    scores = logits[ids]
    return ids[scores >= np.partition(scores, -k)[-k]]
