"""Choosing the next token. The filters apply in the order that transformers uses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.generation import Sampling
from edgellm.runtime.engine import Ids, Logits
from edgellm.runtime.sampling.truncation import TOP_H_CANDIDATES, top_h_count, truncated

_GROUPS = 1024


class Sampler:
    def __init__(self, params: Sampling, seed: int | None) -> None:
        self._params = params
        self._random = np.random.default_rng(seed)

    def sample(self, scores: Logits) -> int:
        """Penalties are the logits processors' job, and come first."""
        params = self._params
        if params.temperature == 0:
            return int(scores.argmax())
        count = params.top_k
        if params.top_h:
            best = scores[_top_k(scores, min(TOP_H_CANDIDATES, len(scores)))]
            count = min(count or len(scores), top_h_count(self._weights(best), params.top_h))
        if 0 < count < len(scores):
            ids = _top_k(scores, count)
            return int(ids[self._draw_filtered(self._weights(scores[ids]))])
        return self._draw_filtered(self._weights(scores))

    def _weights(self, scores: Logits) -> NDArray[np.float32]:
        weights = scores - scores.max()
        with np.errstate(over="ignore"):
            # Below this, float32 would round the temperature to zero.
            weights /= np.float32(max(self._params.temperature, 1e-20))
        return np.exp(weights, out=weights)

    def _draw_filtered(self, weights: NDArray[np.float32]) -> int:
        params = self._params
        if params.typical_p < 1 or params.epsilon_cutoff or params.eta_cutoff:
            return self._draw(truncated(weights, params))
        nucleus = params.top_p * float(weights.sum())
        if params.min_p:
            weights *= weights >= params.min_p
        # Top-p by rejection, which needs no sort: a token is in if the likelier ones leave room.
        # One that is out rules out all less likely ones, so few draws are needed.
        while True:
            index = self._draw(weights)
            if params.top_p == 1:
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
