"""Running all passages through a model at once, and stopping at each matrix.

The passages are one packed step, so memory holds the activations of one layer and no others, and
nothing here needs to know a family. With rounded weights, every token is there twice: the first
half of the rows runs the original model, and the second half the model as rounded so far.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgellm.errors import EdgellmError
from edgellm.models.anatomy import dissect
from edgellm.models.ops.mixture import activate_expert, mix
from edgellm.models.step import Step
from edgellm.models.streaming import Streamed, StreamingMode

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
    original_x: Tensor
    weights: Tensor | None = None  # of the tokens

    def moments(self, weights: Tensor | None = None, *, of_drift: bool = False) -> Tensor:
        """The weighted mean of x x^T, or of x (original_x - x)^T."""
        weights = self.weights if weights is None else weights
        weights = self.x.new_ones(len(self.x)) if weights is None else weights
        total = self.x.new_zeros(self.x.shape[1], self.x.shape[1])
        parts = (
            t.split(_TOKENS_AT_ONCE) for t in (self.x, self.original_x, weights / weights.sum())
        )
        for x, original_x, weight in zip(*parts, strict=True):
            total.addmm_((x * weight[:, None]).T, original_x - x if of_drift else x)
        if not total.isfinite().all():
            raise EdgellmError(
                f"The inputs of {self.name} are not finite on the calibration text, so the "
                "checkpoint is damaged or overflows."
            )
        return total


class _ReachedHead(Exception):
    pass


def walk(
    original: Streamed,
    rounded: Streamed | None,
    passages: list[list[int]],
    visit: Callable[[Site], None],
) -> None:
    """`visit` may change the site's rounded weights, and the walk goes on with the new ones."""
    model, copies = original.model, passages * (2 if rounded else 1)
    specs = model.state_specs("float32")
    anatomy = dissect(model, specs)
    with torch.device(original.device):
        ids, lengths = (
            torch.tensor([i for p in copies for i in p]),
            torch.tensor([*map(len, copies)]),
        )
        positions = torch.cat([torch.arange(len(passage)) for passage in copies])
        slots = torch.arange(len(copies)).repeat_interleave(lengths)
        # Zeros that take no memory until their layer writes to them.
        cells = int(lengths.max())
        state = {s.name: torch.zeros(()).expand(len(copies), *s.shape(cells)) for s in specs}
    last_reader = {r.state.name: r.layer for r in anatomy.recurrences}
    last_reader |= {s.name: a.layer for a in anatomy.attention for s in (a.keys, a.values)}

    def forget(x: Tensor, layers: int) -> Tensor:
        for name in (name for name, reader in last_reader.items() if reader == layers - 1):
            del state[name]
        return x

    step = Step(slots, positions, lengths[slots], state)
    mode = _Walk(original, rounded, anatomy.products[-1].weight, visit)
    with contextlib.suppress(_ReachedHead), torch.no_grad(), model.tapped(forget), mode:
        original.call(ids, step, torch.arange(len(ids), device=ids.device))


class _Walk(StreamingMode):
    def __init__(
        self,
        original: Streamed,
        rounded: Streamed | None,
        head: Tensor,
        visit: Callable[[Site], None],
    ) -> None:
        super().__init__(original)
        self._models = (original, rounded) if rounded else (original,)
        self._head, self._visit = head, visit

    def _halves(self, *tensors: Tensor) -> list[tuple[Any, ...]]:
        parts = (tensor.chunk(len(self._models)) for tensor in tensors)
        return list(zip(self._models, *parts, strict=True))

    def _stop_at(
        self,
        weight: Tensor,
        first: int,
        end: int,
        inputs: list[Tensor],
        weights: Tensor | None = None,
    ) -> None:
        x = self._models[-1].seen_by(weight, inputs[-1])
        self._visit(Site(self.weights.names[id(weight)], first, end, x, inputs[0], weights))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        self._stop_at(weight, 0, len(weight), [half for _, half in self._halves(x)])
        if weight is self._head:
            raise _ReachedHead  # the logits of so many tokens would be huge
        y = x.new_empty(len(x), len(weight))
        for model, own_x, own_y in self._halves(x, y):
            model.multiply(own_x, weight, 0, len(weight), own_y)
        return y

    def look_up(self, ids: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([model.look_up(own, weight) for model, own in self._halves(ids)])

    def experts(self, *operands: Any) -> Tensor:
        x, chosen, shares, up, down, count, activation, gated = operands
        halves = self._halves(x, chosen, shares)
        for expert in range(count):
            tokens, weights = _expert_tokens(expert, *halves[-1][2:], least=x.shape[1])
            inputs = [own_x[tokens] for _, own_x, *_ in halves]
            rows = (expert * len(up) // count, (expert + 1) * len(up) // count)
            self._stop_at(up, *rows, inputs, weights)
            inputs = [
                activate_expert(model.multiply(own, up, *rows), activation, gated)[
                    :, : down.shape[1]
                ]
                for model, own in zip(self._models, inputs, strict=True)
            ]
            rows = (expert * len(down) // count, (expert + 1) * len(down) // count)
            self._stop_at(down, *rows, inputs, weights)
        return torch.cat([mix(model.multiply, *own, *operands[3:]) for model, *own in halves])


def _expert_tokens(
    expert: int, chosen: Tensor, shares: Tensor, least: int
) -> tuple[Tensor, Tensor]:
    """An expert's tokens and their weights. One with few tokens, or none, is lent others."""
    weights = (shares * (chosen == expert)).sum(1).square()
    own, others = weights.nonzero()[:, 0], (weights == 0).nonzero()[:, 0]
    drawn = torch.randperm(len(others), generator=torch.Generator().manual_seed(expert))
    lent = others[drawn[: max(0, least - len(own))].to(others.device)]
    weights /= weights.sum().clamp(min=1e-30) / max(len(own), 1)
    weights[lent] = _LENT_WEIGHT / least
    tokens = torch.cat([own, lent])
    return tokens, weights[tokens]
