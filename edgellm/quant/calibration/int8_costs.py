"""Estimating the KL that each matrix adds under round-to-nearest (RTN) INT8.

Quantization errors are independent, each with a variance of scale^2 / 12. So their effect follows
from the squares of a matrix's inputs and of the gradients at its outputs, which one passage gives.
"""

from pathlib import Path

import torch
from torch import Tensor

from edgellm.bundle.formats import FORMATS
from edgellm.checkpoints.source import SourceModel
from edgellm.models.reference.gradients import backpropagate, on_gradient
from edgellm.models.reference.streaming import MatrixRows, Observer, WeightProvider
from edgellm.progress import progress
from edgellm.quant.blocks import blocked, rtn_scales

_INT8 = FORMATS["int8"]
_PASSAGES = 4
_TOKENS_OF_EACH = 32


def int8_costs(
    source_model: SourceModel, passages: list[list[int]], scratch: Path
) -> dict[str, float]:
    """In nats a token. The passages are joined, so that the weights are read in only one pass."""
    first, *others = passages[:_PASSAGES]
    ids = first[:_TOKENS_OF_EACH] + [i for other in others for i in other[-_TOKENS_OF_EACH:]]
    ids = ids[: source_model.model.context]
    provider = WeightProvider(source_model.model, source_model.weights)
    observer = _Costs(provider)
    with progress("Measuring sensitivity", 1, "passage"):
        backpropagate(provider, ids, observer, scratch)
    return {name: cost / len(ids) for name, cost in observer.costs.items()}


class _Costs(Observer):
    def __init__(self, provider: WeightProvider) -> None:
        self._provider = provider
        self.costs = dict.fromkeys(provider.matrices, 0.0)

    def after_matmul(self, rows: MatrixRows, x: Tensor, y: Tensor) -> None:
        on_gradient(y, self._add_matmul, rows, _group_squares(x.detach()))

    def after_lookup(self, name: str, y: Tensor) -> None:
        on_gradient(y, self._add_lookup, name, _variances(y.detach()))

    def _add_matmul(self, rows: MatrixRows, input_squares: Tensor, gradient: Tensor) -> None:
        for place, weight in self._provider.slices(rows):
            effects = (gradient[:, place].square().T @ input_squares).flatten()
            self.costs[rows.name] += float(torch.vdot(effects, _variances(weight).flatten())) / 2

    def _add_lookup(self, name: str, variances: Tensor, gradient: Tensor) -> None:
        self.costs[name] += float((_group_squares(gradient) * variances).sum()) / 2


def _group_squares(x: Tensor) -> Tensor:
    return blocked(x.square(), _INT8.group_size).sum(2)


def _variances(rows: Tensor) -> Tensor:
    return rtn_scales(blocked(rows, _INT8.group_size), _INT8).square() / 12
