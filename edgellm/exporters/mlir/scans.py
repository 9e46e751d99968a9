"""The ops with a recurrent state, for one sequence. A scan is a loop over the step's tokens."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.exporters.mlir.functions import Functions
from edgellm.exporters.mlir.matmuls import is_single
from edgellm.ops.dense import activate

# From a state, a token's rows and the layer's constants, to its output and the next state.
_Advance = Callable[..., tuple[Tensor, Tensor]]


def _resumed(state: Tensor, positions: Tensor) -> Tensor:
    return torch.where(positions[:1, None] == 0, 0.0, state[0])


def _scan(
    functions: Functions,
    advance: _Advance,
    state: Tensor,
    rows: tuple[Tensor, ...],
    constant: Tensor,
) -> tuple[Tensor, Tensor]:
    if is_single(rows[0]):
        y, state = advance(state, constant, *(part[0] for part in rows))
        return y[None], state[None]
    y, state = functions.loop(
        _scan_row, (torch.zeros_like(rows[0]), state), advance, constant, rows
    )
    return y, state[None]


def _scan_row(
    row: int,
    carried: tuple[Tensor, Tensor],
    advance: _Advance,
    constant: Tensor,
    rows: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor]:
    y, state = advance(carried[1], constant, *(part.select(0, row) for part in rows))
    return carried[0].slice_scatter(y[None], 0, row, row + 1), state


def causal_conv(
    x: Tensor, state: Tensor, positions: Tensor, taps: Tensor, bias: Tensor | None, activation: int
) -> tuple[Tensor, Tensor]:
    inputs, tokens = torch.cat([_resumed(state, positions), x]), x.shape[0]
    y = reduce(torch.add, (inputs[i : i + tokens] * taps[i] for i in range(len(taps))))
    return activate(y if bias is None else y + bias, activation), inputs[tokens:][None]


def selective_scan(
    functions: Functions,
    x: Tensor,
    state: Tensor,
    positions: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    steps: Tensor | None,
    step_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    low: float,
    high: float,
) -> tuple[Tensor, Tensor]:
    step = x.new_ones(x.shape[0], len(a))
    if steps is not None:
        step = functional.softplus(steps if step_bias is None else steps + step_bias)
        step = step.clamp(low, min(high, torch.finfo(torch.float32).max))
    y, state = _scan(functions, _selective, _resumed(state, positions), (x, step, b, c), a)
    if skip is not None:
        y = y + (x.unflatten(1, (len(a), -1)) * skip[:, None]).flatten(1)
    return y if gate is None else y * functional.silu(gate), state


def _selective(
    state: Tensor, a: Tensor, x: Tensor, step: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    heads, size = len(a), state.shape[1]
    groups = len(b) // size
    by_head = (groups, heads // groups, -1)
    step = step.view(*by_head, 1)
    decay = (step * a.unflatten(0, by_head[:2])[:, :, None]).exp()
    inputs = x.view(*by_head, 1) * step * b.view(groups, 1, 1, size)
    after = state.view(*by_head, size) * decay + inputs
    return (after * c.view(groups, 1, 1, size)).sum(3).flatten(), after.flatten(0, 2)


def modal_scan(
    functions: Functions, x: Tensor, state: Tensor, positions: Tensor, system: Tensor
) -> tuple[Tensor, Tensor]:
    return _scan(functions, _modal, _resumed(state, positions), (x,), system)


def _modal(state: Tensor, system: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    rank, modes = (system.shape[1] - 3) // 2, state.shape[1] // 2
    real, imaginary = state[:, :modes], state[:, modes:]
    along, across = system[:, 0, :modes], system[:, 0, modes:]
    rotated = [real * along - imaginary * across, real * across + imaginary * along]
    after = torch.cat(rotated, dim=1) + x[:, None] * system[:, 2]
    if rank:
        left, right = system[:, 3 : 3 + rank], system[:, 3 + rank :]
        after = after + (left * (right * state[:, None]).sum(2, keepdim=True)).sum(1)
    return (after * system[:, 1]).sum(1), after
