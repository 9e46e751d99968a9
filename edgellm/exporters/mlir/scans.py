"""The ops with a recurrent state, for one sequence. A scan is a loop over the step's tokens."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.exporters.mlir.functions import Call
from edgellm.exporters.mlir.matmuls import is_single
from edgellm.ops.dense import activate

# From a state, a token's rows and the layer's constants, to its output and the next state.
_Advance = Callable[..., tuple[Tensor, Tensor]]
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def _resumed(call: Call) -> Tensor:
    return torch.where(call.positions[:1, None] == 0, 0.0, call.state[0])


def _scan(call: Call, advance: _Advance, constant: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    state = _resumed(call)
    if is_single(call.x):
        y, state = advance(state, constant, *(part[0] for part in rows))
        return y[None], state[None]
    carried = (torch.zeros_like(call.x), state)
    y, state = call.functions.loop(_scan_row, carried, advance, constant, list(rows))
    return y, state[None]


def _scan_row(
    row: int, carried: tuple[Tensor, ...], advance: _Advance, constant: Tensor, rows: list[Tensor]
) -> tuple[Tensor, Tensor]:
    y, state = advance(carried[1], constant, *(part.select(0, row) for part in rows))
    return carried[0].slice_scatter(y[None], 0, row, row + 1), state


def causal_conv(call: Call) -> tuple[Tensor, Tensor]:
    inputs = torch.cat([_resumed(call), call.x])
    tokens = call.x.shape[0]
    y = reduce(torch.add, (inputs[i : i + tokens] * call.taps[i] for i in range(len(call.taps))))
    y = activate(y if call.bias is None else y + call.bias, call.activation)
    return y, inputs[tokens:][None]


def selective_scan(call: Call) -> tuple[Tensor, Tensor]:
    heads = len(call.a)
    step = call.x.new_ones(call.x.shape[0], heads)
    if call.steps is not None:
        step = call.steps if call.step_bias is None else call.steps + call.step_bias
        step = functional.softplus(step).clamp(call.low, min(call.high, _LARGEST_FLOAT))
    y, state = _scan(call, _selective, call.a, call.x, step, call.b, call.c)
    if call.skip is not None:
        y = y + (call.x.unflatten(1, (heads, -1)) * call.skip[:, None]).flatten(1)
    return y if call.gate is None else y * functional.silu(call.gate), state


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


def modal_scan(call: Call) -> tuple[Tensor, Tensor]:
    return _scan(call, _modal, call.system, call.x)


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
