"""Running all passages through a model at once, and stopping at each matrix.

The passages are one packed step, so memory holds the activations of one layer and no others, and
nothing here needs to know a family.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgellm import system
from edgellm.errors import EdgellmError
from edgellm.models.reference.model_stats import model_stats
from edgellm.models.reference.packing import all_logit_indices, pack
from edgellm.models.reference.streaming import MatrixRows, Observer, WeightProvider

# What the tokens lent to a rarely used expert weigh together, as a count of tokens routed to it.
_LENT_WEIGHT = 64
_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class MatmulInputs:
    rows: MatrixRows
    x: Tensor
    token_weights: Tensor | None  # an expert's, from its routing weights

    def hessian(self, token_weights: Tensor | None) -> Tensor:
        """The mean of x x^T, weighted by these token weights or else by an expert's."""
        weights = self.token_weights if token_weights is None else token_weights.to(self.x.device)
        weights = self.x.new_ones(len(self.x)) if weights is None else weights
        total = self.x.new_zeros(self.x.shape[1], self.x.shape[1])
        parts = (t.split(_TOKENS_AT_ONCE) for t in (self.x, weights / weights.sum()))
        for x, weight in zip(*parts, strict=True):
            total.addmm_((x * weight[:, None]).T, x)
        if not total.isfinite().all():
            raise EdgellmError(
                f"The inputs of {self.rows.name} are not finite on the calibration text, so the "
                "checkpoint is damaged or overflows."
            )
        return total


class _ReachedHead(Exception):
    pass


def run_layerwise(
    provider: WeightProvider, passages: list[list[int]], visit: Callable[[MatmulInputs], None]
) -> None:
    """`visit` may rewrite the rows that it is shown, and the run goes on with the new ones."""
    model = provider.model
    specs = model.state_specs("float32")
    stats = model_stats(model, specs)
    ids, step = pack(model, passages, device=provider.device)
    longest = max(map(len, passages))
    # Zeros that take no memory until their layer writes to them.
    zero = torch.zeros((), device=provider.device)
    step.state.update({s.name: zero.expand(len(passages), *s.shape(longest)) for s in specs})

    def free_state(x: Tensor, layers: int) -> Tensor:
        for name in (name for name, reader in stats.last_readers.items() if reader == layers - 1):
            del step.state[name]
        system.release_freed_memory()
        return x

    visitor = _Visitor(stats.matmuls[-1].weight, visit)
    with contextlib.suppress(_ReachedHead), torch.no_grad(), model.tapped(free_state):
        provider.run(ids, step, all_logit_indices(model, ids), observer=visitor)


class _Visitor(Observer):
    def __init__(self, head: str, visit: Callable[[MatmulInputs], None]) -> None:
        self._head = head
        self._visit = visit
        self._token_weights: Tensor | None = None

    def before_matmul(self, rows: MatrixRows, x: Tensor) -> None:
        self._visit(MatmulInputs(rows, x, self._token_weights))
        if rows.name == self._head and self._token_weights is None:
            raise _ReachedHead  # the logits of so many tokens would be huge

    def run_experts(self, *operands: Any) -> Tensor:
        """Every expert runs, and those with too few tokens for a Hessian are lent some."""
        x, expert_ids, routing_weights, up, down, count, *gating = operands
        y = torch.zeros_like(x)
        for expert in range(count):
            routed = (routing_weights * (expert_ids == expert)).sum(1)
            tokens, self._token_weights = _expert_tokens(expert, routed, x.shape[1])
            routing = (torch.full_like(tokens, expert)[:, None], routed[tokens, None])
            output = super().run_experts(x[tokens], *routing, up, down, count, *gating)
            y.index_add_(0, tokens, output)
        self._token_weights = None
        return y


def _expert_tokens(expert: int, routing_weights: Tensor, least: int) -> tuple[Tensor, Tensor]:
    """At least `least` tokens for an expert, and their weights in its Hessian."""
    weights = routing_weights.square()
    routed = weights.nonzero()[:, 0]
    others = (weights == 0).nonzero()[:, 0]
    drawn = torch.randperm(len(others), generator=torch.Generator().manual_seed(expert))
    lent = others[drawn[: max(0, least - len(routed))].to(others.device)]
    weights /= weights.sum().clamp(min=1e-30) / max(len(routed), 1)
    weights[lent] = _LENT_WEIGHT / least
    tokens = torch.cat([routed, lent])
    return tokens, weights[tokens]
