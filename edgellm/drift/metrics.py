"""Comparing two models' logits, token by token."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass
class Totals:
    """Sums over the scored tokens, in nats."""

    tokens: int = 0
    kl: float = 0.0
    same_top_token: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0

    def add(
        self, logits: NDArray[np.float32], reference: NDArray[np.float32], targets: list[int]
    ) -> None:
        # A row at a time, so that float64 copies stay small whatever the vocabulary.
        for row, reference_row, target in zip(logits, reference, targets, strict=True):
            ours, theirs = _log_softmax(row), _log_softmax(reference_row)
            self.tokens += 1
            self.kl += max(0.0, float((np.exp(theirs) * (theirs - ours)).sum()))
            self.same_top_token += int(row.argmax() == reference_row.argmax())
            self.loss -= float(ours[target])
            self.reference_loss -= float(theirs[target])


def perplexity(loss: float, tokens: int) -> float:
    return math.exp(min(loss / tokens, 700))


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
