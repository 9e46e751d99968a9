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

from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.models.reference.model_stats import model_stats
from edgellm.models.reference.packing import every_output, pack
from edgellm.models.reference.streaming import Streamed, StreamingMode
from edgellm.ops.moe import activate_expert

# What the tokens lent to a rarely chosen expert weigh together, as a count of its own tokens.
_LENT_WEIGHT = 64
_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Site:
    """A matrix, or one expert's rows of it, and the inputs that it meets."""

    name: str
    first: int
    end: int
    x: Tensor
    weights: Tensor | None = None  # of the tokens

    def hessian(self, weights: Tensor | None) -> Tensor:
        """The mean of x x^T, by these weights of the tokens or else the site's own."""
        weights = self.weights if weights is None else weights.to(self.x.device)
        weights = self.x.new_ones(len(self.x)) if weights is None else weights
        total = self.x.new_zeros(self.x.shape[1], self.x.shape[1])
        parts = (t.split(_TOKENS_AT_ONCE) for t in (self.x, weights / weights.sum()))
        for x, weight in zip(*parts, strict=True):
            total.addmm_((x * weight[:, None]).T, x)
        if not total.isfinite().all():
            raise EdgellmError(
                f"The inputs of {self.name} are not finite on the calibration text, so the "
                "checkpoint is damaged or overflows."
            )
        return total


class _ReachedHead(Exception):
    pass


def run_layerwise(
    weights: Streamed, passages: list[list[int]], visit: Callable[[Site], None]
) -> None:
    """`visit` may change the site's weights, and the walk goes on with the new ones."""
    model = weights.model
    specs = model.state_specs("float32")
    stats = model_stats(model, specs)
    ids, step = pack(model, passages, device=weights.device)
    state, cells = step.state, max(map(len, passages))
    # Zeros that take no memory until their layer writes to them.
    zero = torch.zeros((), device=weights.device)
    state |= {s.name: zero.expand(len(passages), *s.shape(cells)) for s in specs}

    def forget(x: Tensor, layers: int) -> Tensor:
        for name in (name for name, reader in stats.last_readers.items() if reader == layers - 1):
            del state[name]
        host.release_freed_memory()
        return x

    mode = _Walk(weights, stats.products[-1].weight, visit)
    with contextlib.suppress(_ReachedHead), torch.no_grad(), model.tapped(forget), mode:
        weights.call(ids, step, every_output(model, ids))


class _Walk(StreamingMode):
    def __init__(self, weights: Streamed, head: Tensor, visit: Callable[[Site], None]) -> None:
        super().__init__(weights)
        self._head, self._visit = head, visit

    def _stop_at(
        self, weight: Tensor, first: int, end: int, x: Tensor, weights: Tensor | None = None
    ) -> None:
        name = self.weights.names[id(weight)]
        self._visit(Site(name, first, end, self.weights.seen_by(weight, x), weights))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        self._stop_at(weight, 0, len(weight), x)
        if weight is self._head:
            raise _ReachedHead  # the logits of so many tokens would be huge
        return super().product(x, weight)

    def experts(self, *operands: Any) -> Tensor:
        x, chosen, shares, up, down, count, *gating = operands
        y, up_rows, down_rows = torch.zeros_like(x), len(up) // count, len(down) // count
        for expert in range(count):
            own_shares = (shares * (chosen == expert)).sum(1)
            tokens, weights = _expert_tokens(expert, own_shares, x.shape[1])
            rows, inner = (expert * up_rows, (expert + 1) * up_rows), x[tokens]
            self._stop_at(up, *rows, inner, weights)
            inner = activate_expert(self.weights.multiply(inner, up, *rows), *gating)
            rows, inner = (expert * down_rows, (expert + 1) * down_rows), inner[:, : down.shape[1]]
            self._stop_at(down, *rows, inner, weights)
            out = self.weights.multiply(inner, down, *rows)[:, : x.shape[1]]
            y.index_add_(0, tokens, out * own_shares[tokens, None])
        return y


def _expert_tokens(expert: int, shares: Tensor, least: int) -> tuple[Tensor, Tensor]:
    """An expert's tokens and their weights. One with few tokens, or none, is lent others."""
    weights = shares.square()
    own, others = weights.nonzero()[:, 0], (weights == 0).nonzero()[:, 0]
    drawn = torch.randperm(len(others), generator=torch.Generator().manual_seed(expert))
    lent = others[drawn[: max(0, least - len(own))].to(others.device)]
    weights /= weights.sum().clamp(min=1e-30) / max(len(own), 1)
    weights[lent] = _LENT_WEIGHT / least
    tokens = torch.cat([own, lent])
    return tokens, weights[tokens]
