"""The sampling filters that need the whole distribution, as transformers defines them."""

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.generation import Sampling

_Weights = NDArray[np.float32]
TOP_H_CANDIDATES = 100


def top_h_count(weights: _Weights, top_h: float) -> int:
    """How many of these, the likeliest first, hold a share `top_h` of their entropy."""
    shares = _shares(np.sort(weights[weights > 0])[::-1])
    entropies = np.cumsum(-shares * np.log(shares))
    return max(1, int(np.searchsorted(entropies, top_h * entropies[-1], "right")))


def has_cutoffs(settings: Sampling) -> bool:
    return bool(settings.typical_p < 1 or settings.epsilon_cutoff or settings.eta_cutoff)


def truncated(weights: _Weights, settings: Sampling) -> _Weights:
    """Zero for each token that a filter rules out. The likeliest has a weight of 1."""
    least = max(settings.min_p, _nucleus_floor(weights, settings.top_p))
    ids = np.flatnonzero((weights >= least) & (weights > 0))
    if settings.typical_p < 1:
        shares = _shares(weights[ids])
        distances = np.abs(np.log(shares) + _entropy(shares))
        order = np.argsort(distances)
        last = np.searchsorted(np.cumsum(shares[order])[:-1], settings.typical_p)
        ids = ids[distances <= distances[order[last]]]
    if epsilon := settings.epsilon_cutoff:
        shares = _shares(weights[ids])
        ids = ids[shares >= min(epsilon, shares.max())]
    if eta := settings.eta_cutoff:
        shares = _shares(weights[ids])
        ids = ids[shares >= min(eta, eta**0.5 * np.exp(-_entropy(shares)), shares.max())]
    kept = np.zeros_like(weights)
    kept[ids] = weights[ids]
    return kept


def _nucleus_floor(weights: _Weights, top_p: float) -> float:
    if top_p == 1:
        return 0
    ordered = np.sort(weights)[::-1]
    return float(ordered[np.searchsorted(np.cumsum(_shares(ordered))[:-1], top_p)])


def _shares(weights: _Weights) -> NDArray[np.float64]:
    return weights.astype(np.float64) / weights.sum(dtype=np.float64)


def _entropy(shares: NDArray[np.float64]) -> float:
    return float(-(shares * np.log(shares)).sum())
