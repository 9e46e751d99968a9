"""Estimating the KL that each matrix adds when it is rounded to nearest in INT8.

Rounding errors are independent, each with a variance of step^2 / 12. So their effect follows from
the squares of a matrix's inputs, and of the gradients at its outputs. One short passage gives both.
"""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from edgellm.checkpoints.source import SourceModel
from edgellm.models.reference.gradients import backpropagate
from edgellm.models.reference.streaming import Streamed
from edgellm.models.weights import matrices, row_slices
from edgellm.progress import progress
from edgellm.quant.blocks import blocked, rtn_scales

_PASSAGES, _TOKENS_OF_EACH = 4, 32


def int8_costs(
    source_model: SourceModel, passages: list[list[int]], scratch: Path
) -> dict[str, float]:
    """In nats a token. The passages are joined, so that the weights are read in only one pass."""
    first, *others = passages[:_PASSAGES]
    ids = first[:_TOKENS_OF_EACH] + [i for other in others for i in other[-_TOKENS_OF_EACH:]]
    ids, probe = ids[: source_model.model.context], _Probe(source_model)
    with progress("Measuring sensitivity", 1, "passage"):
        backpropagate(probe, ids, probe.add_cost, scratch)
    return {name: cost / len(ids) for name, cost in probe.costs.items()}


class _Probe(Streamed):
    def __init__(self, source_model: SourceModel) -> None:
        super().__init__(source_model.model, source_model.weights)
        self._matrices = matrices(source_model.model)
        self.costs = dict.fromkeys(self._matrices, 0.0)
        # The backward pass meets the uses of a matrix in the reverse order, so these are stacks.
        self._by_use: dict[tuple[str, int | None], list[Tensor]] = defaultdict(list)

    def multiply(self, x: Tensor, weight: Tensor, first: int, end: int) -> Tensor:
        self._by_use[self.names[id(weight)], first].append(blocked(x.square()).sum(2))
        return super().multiply(x, weight, first, end)

    def look_up(self, ids: Tensor, weight: Tensor) -> Tensor:
        rows = super().look_up(ids, weight)
        self._by_use[self.names[id(weight)], None].append(_variances(rows))
        return rows

    def add_cost(self, name: str, first: int | None, gradient: Tensor) -> None:
        by_block = self._by_use[name, first].pop()  # [tokens, blocks]
        if first is None:
            self.costs[name] += float((blocked(gradient.square()).sum(2) * by_block).sum()) / 2
            return
        for start, stop in row_slices(self._matrices[name].weight[first:][: gradient.shape[1]]):
            variances = _variances(self.rows(name, first + start, first + stop))
            effects = gradient[:, start:stop].square().T @ by_block
            self.costs[name] += float(torch.vdot(effects.flatten(), variances.flatten())) / 2


def _variances(rows: Tensor) -> Tensor:
    return rtn_scales(blocked(rows), 8).square() / 12
