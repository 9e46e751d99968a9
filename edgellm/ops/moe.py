"""A mixture of experts, once a router has chosen among them."""

from collections.abc import Callable

import torch
from torch import Tensor

from edgellm.ops.dense import activate, gated_halves
from edgellm.ops.registry import define

# Multiplies activations with the rows `start` to `stop` of a weight.
Multiply = Callable[[Tensor, Tensor, int, int], Tensor]


@define
def experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Tensor,
    down: Tensor,
    count: int,
    activation: int,
    gated: int,
    limit: float = 0.0,
) -> Tensor:
    """Each token's `chosen` experts, weighted by its `shares`. Both are [tokens, top].

    `up` and `down` stack the matrices of all `count` experts, with a gated expert's gate before
    its up projection. Zero rows fill each matrix up to whole tiles. A `limit` clamps a gate from
    above, and its up projection from both sides.
    """
    return mix(_multiply, x, chosen, shares, up, down, count, activation, gated, limit)


def _multiply(x: Tensor, weight: Tensor, start: int, stop: int) -> Tensor:
    return x @ weight[start:stop].T


def mix(
    multiply: Multiply,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Tensor,
    down: Tensor,
    count: int,
    activation: int,
    gated: int,
    limit: float = 0.0,
) -> Tensor:
    y = x.new_zeros(x.shape)
    up_rows, down_rows = len(up) // count, len(down) // count
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = multiply(x[tokens], up, expert * up_rows, (expert + 1) * up_rows)
        inner = activate_expert(inner, activation, gated, limit)[:, : down.shape[1]]
        out = multiply(inner, down, expert * down_rows, (expert + 1) * down_rows)
        y.index_add_(0, tokens, out[:, : x.shape[1]] * shares[tokens, ranks, None])
    return y


def activate_expert(x: Tensor, activation: int, gated: int, limit: float = 0.0) -> Tensor:
    if limit:
        gate, up = x.chunk(2, dim=1)
        return activate(gate.clamp(max=limit), activation) * up.clamp(-limit, limit)
    return (gated_halves if gated else activate)(x, activation)


experts.register_fake(lambda x, *_: x.new_empty(x.shape))
