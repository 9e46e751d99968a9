"""A mixture of experts, and its router."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgellm.ops.dense import activate, gated_halves
from edgellm.ops.schema import Indices, Weight, define

# Multiplies activations with the rows `start` to `stop` of a weight.
Matmul = Callable[[Tensor, Tensor, int, int], Tensor]


@define(
    shapes=lambda call: [(call.x.shape[0], call.top)] * 2, fused={"norm": Tensor, "epsilon": 0.0}
)
def router(
    x: Tensor, weight: Tensor, top: int, renormalize: int, scale: float = 1.0
) -> tuple[Indices, Tensor]:
    """Expert ids and routing weights. Fusion makes this of a matmul, a top-k and a softmax."""
    scores = x @ weight.T
    best, expert_ids = (scores if renormalize else scores.softmax(1)).topk(top)
    return expert_ids, (best.softmax(1) if renormalize else best) * scale


@define(
    flops=lambda call, context: (
        2 * (2 + call.gated) * call.expert_ids.shape[1] * call.x.shape[1] * call.down.shape[1]
    ),
    derived={"inner": lambda call: call.down.shape[1]},
    fused={"norm": Tensor, "residual": Tensor, "epsilon": 0.0},
    typed_by="up",
)
def experts(
    x: Tensor,
    expert_ids: Indices,
    routing_weights: Tensor,
    up: Weight,
    down: Weight,
    count: int,
    activation: int,
    gated: int,
    limit: float = 0.0,
) -> Tensor:
    """The weighted sum of each token's experts. Ids and routing weights are [tokens, top].

    `up` and `down` stack the matrices of all `count` experts, with a gated expert's gate before
    its up projection. Zero rows pad each matrix to whole tiles. A `limit` clamps a gate from
    above, and its up projection from both sides.
    """
    return mix(_matmul, x, expert_ids, routing_weights, up, down, count, activation, gated, limit)


def _matmul(x: Tensor, weight: Tensor, start: int, stop: int) -> Tensor:
    return x @ weight[start:stop].T


def mix(matmul: Matmul, *arguments: Any) -> Tensor:
    """`experts`, for a caller with another way to read the weights."""
    x, expert_ids, routing_weights, up, down, count, *gating = arguments
    y = x.new_zeros(x.shape)
    up_rows, down_rows = len(up) // count, len(down) // count
    for expert in expert_ids.unique().tolist():
        tokens, ranks = torch.where(expert_ids == expert)
        inner = matmul(x[tokens], up, expert * up_rows, (expert + 1) * up_rows)
        inner = activate_expert(inner, *gating)[:, : down.shape[1]]
        out = matmul(inner, down, expert * down_rows, (expert + 1) * down_rows)
        y.index_add_(0, tokens, out[:, : x.shape[1]] * routing_weights[tokens, ranks, None])
    return y


def activate_expert(x: Tensor, activation: int, gated: int, limit: float = 0.0) -> Tensor:
    if limit:
        gate, up = x.chunk(2, dim=1)
        return activate(gate.clamp(max=limit), activation) * up.clamp(-limit, limit)
    return (gated_halves if gated else activate)(x, activation)
