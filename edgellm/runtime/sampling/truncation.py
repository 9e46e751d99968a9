"""The sampling filters that need the whole distribution, as transformers defines them."""

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.generation import Sampling

_Weights = NDArray[np.float32]
TOP_H_CANDIDATES = 100


def top_h_count(weights: _Weights, top_h: float) -> int:
    """How many of these, the likeliest first, hold the fraction `top_h` of their entropy."""
    probs = _normalized(np.sort(weights[weights > 0])[::-1])
    entropies = np.cumsum(-probs * np.log(probs))
    return max(1, int(np.searchsorted(entropies, top_h * entropies[-1], "right")))


def truncated(weights: _Weights, params: Sampling) -> _Weights:
    """Zero for each token that a filter rules out. The likeliest has a weight of 1."""
    least = max(params.min_p, _nucleus_floor(weights, params.top_p))
    ids = np.flatnonzero((weights >= least) & (weights > 0))
    if params.typical_p < 1:
        probs = _normalized(weights[ids])
        distances = np.abs(np.log(probs) + _entropy(probs))
        order = np.argsort(distances)
        last = np.searchsorted(np.cumsum(probs[order])[:-1], params.typical_p)
        ids = ids[distances <= distances[order[last]]]
    if epsilon := params.epsilon_cutoff:
        probs = _normalized(weights[ids])
        ids = ids[probs >= min(epsilon, probs.max())]
    if eta := params.eta_cutoff:
        probs = _normalized(weights[ids])
        ids = ids[probs >= min(eta, eta**0.5 * np.exp(-_entropy(probs)), probs.max())]
    kept = np.zeros_like(weights)
    kept[ids] = weights[ids]
    return kept


def _nucleus_floor(weights: _Weights, top_p: float) -> float:
    if top_p == 1:
        return 0
    ordered = np.sort(weights)[::-1]
    return float(ordered[np.searchsorted(np.cumsum(_normalized(ordered))[:-1], top_p)])


def _normalized(weights: _Weights) -> NDArray[np.float64]:
    return weights.astype(np.float64) / weights.sum(dtype=np.float64)


def _entropy(probs: NDArray[np.float64]) -> float:
    return float(-(probs * np.log(probs)).sum())
