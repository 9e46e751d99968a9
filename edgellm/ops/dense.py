"""Products, lookups, norms and gates."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.registry import define


@define
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


@define
def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return weight[ids]


@define
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalizes each run of len(weight) values: the whole row, or each head."""
    runs = x.unflatten(1, (-1, len(weight)))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + epsilon) * weight).flatten(1)


@define
def columns(x: Tensor, start: int, stop: int) -> Tensor:
    """One part of a fused projection. Kernels can read it where it lies."""
    return x[:, start:stop].clone(memory_format=torch.contiguous_format)


def split(x: Tensor, widths: Iterable[int]) -> list[Tensor]:
    return [columns(x, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


SILU, GELU_TANH, RELU, GELU = 1, 2, 3, 4  # the activations that kernels have; 0 is none


def activate(x: Tensor, kind: int) -> Tensor:
    if kind in {GELU, GELU_TANH}:
        return functional.gelu(x, approximate="tanh" if kind == GELU_TANH else "none")
    return functional.silu(x) if kind == SILU else x.relu() if kind == RELU else x


@define
def activation(x: Tensor, kind: int) -> Tensor:
    return activate(x, kind)


def gated_halves(x: Tensor, kind: int) -> Tensor:
    """The activation of each row's first half, times its second half."""
    first, second = x.chunk(2, dim=1)
    return activate(first, kind) * second


@define
def gate(x: Tensor, kind: int) -> Tensor:
    return gated_halves(x, kind)


@define
def sinkhorn(x: Tensor, rounds: int, epsilon: float) -> Tensor:
    """From square matrices of scores to weights whose columns, and nearly whose rows, sum to 1."""
    x = x.softmax(2) + epsilon
    for axis in (1, *(2, 1) * (rounds - 1)):
        x = x / (x.sum(axis, keepdim=True) + epsilon)
    return x


@define
def tap(x: Tensor, index: int) -> Tensor:
    """Marks a value for capture, so that it can be found in the graph."""
    return x.clone()


# Shapes alone, for capture on the meta device.
linear.register_fake(lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]))
embedding.register_fake(lambda ids, weight: weight.new_empty(ids.shape[0], weight.shape[1]))
columns.register_fake(lambda x, start, stop: x.new_empty(x.shape[0], stop - start))
gate.register_fake(lambda x, kind: x.new_empty(x.shape[0], x.shape[1] // 2))
for _op in (activation, rms_norm, sinkhorn, tap):
    _op.register_fake(lambda x, *_: x.new_empty(x.shape))
