"""Measuring, on the original model, what rounding each matrix would cost."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from edgellm.devices import host
from edgellm.models.reference.gradients import backpropagate
from edgellm.models.reference.streaming import Streamed
from edgellm.models.weights import matrices, row_slices, tensors
from edgellm.progress import progress
from edgellm.quant.blocks import blocked, rtn_scales
from edgellm.quant.calibration.layerwise import Site, run_layerwise
from edgellm.quant.gptq import Factored
from edgellm.quant.weights_file import finite_rows

_LEAST_TOKEN_WEIGHT = 0.05


@dataclass(frozen=True)
class Sensitivity:
    costs: dict[str, float]  # the KL that each matrix would add in 4 bits, in nats a token
    token_squares: dict[str, Tensor]  # how much each token's output matters, for a plain product
    table_hessians: dict[str, Tensor]  # for a tied table, which is read before its product is


class _Gradients:
    """Sums of squared gradients: by a product's row and token, and by a lookup's column."""

    def __init__(self, weights: Streamed) -> None:
        own = matrices(weights.model).items()
        self.rows = {name: torch.zeros(len(m.weight), device=weights.device) for name, m in own}
        self.tokens: dict[str, list[Tensor]] = defaultdict(list)
        self.columns: dict[str, Tensor] = {}

    def add(self, name: str, first: int | None, gradient: Tensor) -> None:
        squares = gradient.square()
        if first is None:
            self.columns[name] = self.columns.get(name, 0) + squares.sum(0)
            return
        self.rows[name][first : first + squares.shape[1]] += squares.sum(0)
        if squares.shape[1] == len(self.rows[name]):
            self.tokens[name].append(squares.sum(1))


def _release_freed_memory(x: Tensor, _layers: int) -> Tensor:
    """Small, lasting blocks come between the large ones, and the heap would grow by gigabytes."""
    host.release_freed_memory()
    return x


def measure_sensitivity(weights: Streamed, passages: list[list[int]], scratch: Path) -> Sensitivity:
    gradients, own = _Gradients(weights), matrices(weights.model)
    for name, tensor in tensors(weights.model).items():
        for start, stop in row_slices(tensor):
            finite_rows(weights, name, start, stop)
    bar = progress("Measuring sensitivity", len(passages), "passage")
    with bar, weights.model.tapped(_release_freed_memory):
        for passage in passages:
            backpropagate(weights, passage, gradients.add, scratch)
            bar.update()
    tokens = sum(map(len, passages))
    token_squares = {name: torch.cat(parts) for name, parts in gradients.tokens.items()}
    costs, table_hessians = dict.fromkeys(own, 0.0), {}

    def add_cost(name: str, first: int, end: int, row_weights: Tensor, pivots: Tensor) -> None:
        by_block = blocked(pivots[None]).sum(2)[0]
        for start, stop in row_slices(own[name].weight[first:end]):
            steps = rtn_scales(blocked(weights.rows(name, first + start, first + stop)), 4)
            variances = steps.square() @ by_block / 12
            costs[name] += float(variances @ row_weights[start:stop]) / 2 / tokens

    def visit(site: Site) -> None:
        name, row_weights = site.name, gradients.rows[site.name][site.first : site.end]
        hessian = site.hessian(token_weights(token_squares.get(name), 1))
        if name in gradients.columns:
            hessian.diagonal().add_(
                gradients.columns.pop(name) / row_weights.sum().clamp(min=1e-30)
            )
            table_hessians[name] = hessian
        add_cost(name, site.first, site.end, row_weights, Factored.of(hessian).pivots)
        bar.update((site.end - site.first) * site.x.shape[1])

    total = sum(own[name].weight.numel() for name, rows in gradients.rows.items() if rows.any())
    with progress("Measuring inputs", total, " weights") as bar:
        run_layerwise(weights, passages, visit)
    for name, columns in gradients.columns.items():
        if not own[name].on_host:
            rows = len(own[name].weight)
            add_cost(name, 0, rows, columns.new_full([rows], 1 / rows), columns)
    return Sensitivity(costs, token_squares, table_hessians)


def token_weights(squares: Tensor | None, power: float) -> Tensor | None:
    """From the squared gradients at a product's tokens. No token is left without weight."""
    if squares is None:
        return None
    return (squares / squares.mean().clamp(min=1e-30)) ** power + _LEAST_TOKEN_WEIGHT
