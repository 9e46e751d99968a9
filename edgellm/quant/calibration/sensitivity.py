"""Measuring, on the source model, what quantizing each matrix would cost."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from edgellm import system
from edgellm.bundle.formats import FORMATS
from edgellm.models.reference.gradients import backpropagate, on_gradient
from edgellm.models.reference.streaming import MatrixRows, Observer, WeightProvider
from edgellm.models.weights import row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import blocked, rtn_scales
from edgellm.quant.calibration.layerwise import MatmulInputs, run_layerwise
from edgellm.quant.gptq import Factored
from edgellm.quant.weights_file import finite_rows

_INT4 = FORMATS["int4"]
_LEAST_TOKEN_WEIGHT = 0.05


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[str, float]  # the KL that each matrix would add in 4 bits, in nats a token
    token_squares: dict[str, Tensor]  # how much each token's output matters; not for experts
    table_hessians: dict[str, Tensor]  # of tied embeddings, which are looked up first


class _SquaredGradients(Observer):
    """Their sums: by row and by token for a matmul, and by column for a lookup."""

    def __init__(self, provider: WeightProvider) -> None:
        self.rows = {
            name: torch.zeros(len(matrix.weight), device=provider.device)
            for name, matrix in provider.matrices.items()
        }
        self.tokens: dict[str, list[Tensor]] = defaultdict(list)
        self.columns: dict[str, Tensor] = {}

    def after_matmul(self, rows: MatrixRows, x: Tensor, y: Tensor) -> None:
        on_gradient(y, self._add_matmul, rows)

    def after_lookup(self, name: str, y: Tensor) -> None:
        on_gradient(y, self._add_lookup, name)

    def _add_matmul(self, rows: MatrixRows, gradient: Tensor) -> None:
        squares = gradient.square()
        self.rows[rows.name][rows.first : rows.end] += squares.sum(0)
        if len(rows) == len(self.rows[rows.name]):
            self.tokens[rows.name].append(squares.sum(1))

    def _add_lookup(self, name: str, gradient: Tensor) -> None:
        self.columns[name] = self.columns.get(name, 0) + gradient.square().sum(0)


def _release_freed_memory(x: Tensor, _layers: int) -> Tensor:
    """Small, lasting blocks come between the large ones, and the heap would grow by gigabytes."""
    system.release_freed_memory()
    return x


def measure_sensitivity(
    provider: WeightProvider, passages: list[list[int]], scratch: Path
) -> Sensitivity:
    for name, tensor in tensors(provider.model).items():
        for start, stop in row_slices(tensor):
            finite_rows(provider, name, start, stop)
    gradients = _SquaredGradients(provider)
    bar = progress("Measuring sensitivity", len(passages), "passage")
    with bar, provider.model.tapped(_release_freed_memory):
        for passage in passages:
            backpropagate(provider, passage, gradients, scratch)
            bar.update()
    tokens = sum(map(len, passages))
    token_squares = {name: torch.cat(parts) for name, parts in gradients.tokens.items()}
    matrices = provider.matrices
    costs = dict.fromkeys(matrices, 0.0)
    table_hessians = {}

    def add_cost(rows: MatrixRows, row_weights: Tensor, pivots: Tensor) -> None:
        by_group = blocked(pivots[None], _INT4.group_size).sum(2)[0]
        for place, weight in provider.slices(rows):
            scales = rtn_scales(blocked(weight, _INT4.group_size), _INT4)
            variances = scales.square() @ by_group / 12
            costs[rows.name] += float(variances @ row_weights[place]) / 2 / tokens

    def visit(inputs: MatmulInputs) -> None:
        rows = inputs.rows
        row_weights = gradients.rows[rows.name][rows.first : rows.end]
        hessian = inputs.hessian(token_weights(token_squares.get(rows.name), 1))
        if rows.name in gradients.columns:
            as_table = gradients.columns.pop(rows.name) / row_weights.sum().clamp(min=1e-30)
            hessian.diagonal().add_(as_table)
            table_hessians[rows.name] = hessian
        add_cost(rows, row_weights, Factored.of(hessian).pivots)
        bar.update(len(rows) * inputs.x.shape[1])

    total = sum(m.weight.numel() for name, m in matrices.items() if gradients.rows[name].any())
    with progress("Measuring inputs", total, " weights") as bar:
        run_layerwise(provider, passages, visit)
    for name, columns in gradients.columns.items():
        if not matrices[name].on_host:
            count = len(matrices[name].weight)
            add_cost(MatrixRows(name, 0, count), columns.new_full([count], 1 / count), columns)
    return Sensitivity(costs, token_squares, table_hessians)


def token_weights(squares: Tensor | None, power: float) -> Tensor | None:
    """From the squared gradients at a matmul's tokens. No token is left without weight."""
    if squares is None:
        return None
    return (squares / squares.mean().clamp(min=1e-30)) ** power + _LEAST_TOKEN_WEIGHT
