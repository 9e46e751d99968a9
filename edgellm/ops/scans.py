"""The ops that keep a recurrent state in each slot. They return their output and the next state.

A sequence's tokens come in order, and the one at position 0 starts from a state of zeros.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.dense import activate
from edgellm.ops.schema import Indices, State, Weight, define

# From some tokens, at most one of each sequence, and their states, to their outputs and states.
_Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _scan(
    advance: _Advance, x: Tensor, state: Tensor, slots: Indices, positions: Indices
) -> tuple[Tensor, Tensor]:
    """Sequences advance side by side: the first token of each, then the second, and so on."""
    y, state = x.new_empty(x.shape), state.clone()
    in_order = slots.argsort(stable=True)
    turns = torch.arange(len(slots), device=x.device)
    turns = turns - torch.searchsorted(slots[in_order], slots[in_order])
    for tokens in in_order[turns.argsort(stable=True)].split(turns.bincount().tolist()):
        before = state[slots[tokens]].masked_fill_(positions[tokens, None, None] == 0, 0)
        y[tokens], state[slots[tokens]] = advance(tokens, before)
    return y, state


@define(flops=lambda call, context: 2 * call.state[0].numel(), offsets={"x": "x_offset"})
def causal_conv(
    x: Tensor,
    state: State,
    slots: Indices,
    positions: Indices,
    taps: Tensor,
    bias: Tensor | None,
    activation: int,
) -> tuple[Tensor, State]:
    """`taps` is [width, channels] and `state` [slots, width - 1, channels], both oldest first."""

    def advance(tokens: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([past, x[tokens, None]], dim=1)
        return (window * taps).sum(1), window[:, 1:]

    y, state = _scan(advance, x, state, slots, positions)
    return activate(y if bias is None else y + bias, activation), state


@define(
    flops=lambda call, context: 5 * call.state[0].numel(),  # leaving out the exponential
    derived={"groups": lambda call: call.b.shape[1] // call.state.shape[2]},
    fused={"weight": Weight, "rank": 0},  # a matmul that widens `rank` columns into the steps
    offsets={name: f"{name}_offset" for name in ("x", "b", "c", "steps", "gate")},
    recompute=True,
)
def selective_scan(
    x: Tensor,
    state: State,
    slots: Indices,
    positions: Indices,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    steps: Tensor | None,
    step_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    low: float,
    high: float,
) -> tuple[Tensor, State]:
    """state = exp(step * a) * state + step * x * b, and y = (state . c + skip * x) * silu(gate).

    `state` is [slots, channels, size]. The channels of a head share `a`, which is [heads, size or
    1] and not positive, its `skip`, and its step: softplus(steps + step_bias) within `low` and
    `high`, or 1 without `steps`. The heads of a group share `b` and `c`, [tokens, groups * size].
    """
    heads = len(a)
    size = state.shape[2]
    groups = b.shape[1] // size
    step = x.new_ones(len(x), heads)
    if steps is not None:
        step = functional.softplus(steps if step_bias is None else steps + step_bias)
        step = step.clamp(low, high)

    def advance(tokens: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        count = len(tokens)
        length = step[tokens, :, None]
        kept = before.view(count, heads, -1, size) * (length * a).exp()[:, :, None]
        inputs = (x[tokens].view(count, heads, -1) * length).view(count, groups, -1, 1)
        after = kept.view(count, groups, -1, size) + inputs * b[tokens].view(count, groups, 1, size)
        return (after @ c[tokens].view(count, groups, size, 1)).flatten(1), after.flatten(1, 2)

    y, state = _scan(advance, x, state, slots, positions)
    if skip is not None:
        y += x * skip.repeat_interleave(x.shape[1] // heads)
    return y if gate is None else y * functional.silu(gate), state


@define(flops=lambda call, context: 7 * call.state[0].numel(), recompute=True)  # without low rank
def modal_scan(
    x: Tensor, state: State, slots: Indices, positions: Indices, system: Tensor
) -> tuple[Tensor, State]:
    """state = poles * state + x * b + the sum of left * (right . state), and y = state . c.

    `state` is [slots, channels, 2 * modes]: real parts, then imaginary ones. `system` stacks
    poles, c, b, each left and each right in that form, as [channels, 3 + 2 * rank, 2 * modes].
    Only the product with the poles is complex.
    """
    rank = (system.shape[1] - 3) // 2
    poles, c, b = system[:, :3].unbind(1)
    left, right = system[:, 3 : 3 + rank], system[:, 3 + rank :]

    def advance(tokens: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        rotated = torch.complex(*before.chunk(2, dim=2)) * torch.complex(*poles.chunk(2, dim=1))
        after = torch.cat([rotated.real, rotated.imag], dim=2) + x[tokens, :, None] * b
        after += (left * (right * before[:, :, None]).sum(3, keepdim=True)).sum(2)
        return (after * c).sum(2), after

    return _scan(advance, x, state, slots, positions)


@define()
def running_max(
    x: Tensor, state: State, slots: Indices, positions: Indices
) -> tuple[Tensor, State]:
    """Each channel's maximum so far. `state` is [slots, 1, channels]."""

    def advance(tokens: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        peak = torch.where(positions[tokens, None] == 0, x[tokens], x[tokens].maximum(before[:, 0]))
        return peak, peak[:, None]

    return _scan(advance, x, state, slots, positions)
