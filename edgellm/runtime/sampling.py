"""Choosing the next token. The filters apply in the order that transformers uses."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import Sampling
from edgellm.errors import EdgellmError
from edgellm.runtime.engine import Ids, Logits

_GROUPS = 1024


def override(defaults: Sampling, options: dict[str, float | None]) -> Sampling:
    """`defaults` with each option that is not None in its place."""
    given = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in options.items()
        if value is not None
    }
    try:
        return msgspec.convert(msgspec.structs.asdict(defaults) | given, Sampling)
    except msgspec.ValidationError as error:
        raise EdgellmError(f"Bad sampling option: {str(error).replace('$.', '')}.") from error


class Sampler:
    def __init__(self, settings: Sampling, seed: int | None, prompt: Iterable[int]) -> None:
        if seed is not None and seed < 0:
            raise EdgellmError(f"The seed must be 0 or more, not {seed}.")
        self._settings = settings
        self._random = np.random.default_rng(seed)
        self._seen = set(prompt)

    def sample(self, logits: Logits) -> int:
        if self._settings.temperature == 0:
            token = int(self._penalize(logits).argmax())
        else:
            ids, weights = self.candidates(logits)
            totals = np.cumsum(weights, dtype=np.float64)
            token = int(ids[np.searchsorted(totals, self._random.random() * totals[-1], "right")])
        self._seen.add(token)
        return token

    def candidates(self, logits: Logits) -> tuple[Ids, NDArray[np.float32]]:
        """The tokens that pass every filter, with weights proportional to their probability."""
        settings = self._settings
        logits = self._penalize(logits)
        ids = _top_k(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
        scores = logits if ids is None else logits[ids]
        # Below this, float32 would round the temperature to zero.
        weights = np.exp((scores - scores.max()) / np.float32(max(settings.temperature, 1e-20)))

        floor = settings.min_p
        if settings.top_p < 1:
            floor = max(floor, _top_p_floor(weights, settings.top_p))
        kept = np.flatnonzero(weights >= floor)
        return (kept if ids is None else ids[kept]), weights[kept]

    def _penalize(self, logits: Logits) -> Logits:
        penalty = self._settings.repetition_penalty
        if penalty == 1:
            return logits
        seen, logits = np.fromiter(self._seen, np.int64), logits.copy()
        logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        return logits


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


def _top_p_floor(weights: NDArray[np.float32], top_p: float) -> float:
    """The least weight in the smallest set of tokens that holds `top_p` of the total."""
    total = float(weights.sum(dtype=np.float64))
    # Tokens below this cannot add up to what top_p leaves out, so they need no sorting.
    ranked = np.sort(weights[weights >= min(1.0, (1 - top_p) * total / len(weights))])[::-1]
    last = int(np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total))
    return float(ranked[min(last, len(ranked) - 1)])
