"""Matmuls, lookups, norms and gates."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ops.schema import Indices, Weight, define


@define(
    shapes=lambda call: [(call.x.shape[0], call.weight.shape[0])],
    flops=lambda call, context: 2 * call.weight.numel(),
    derived={"outputs": lambda call: call.weight.shape[0]},
    fused=dict.fromkeys(["norm", "residual", "factor", "post_norm", "post_bias"], Tensor)
    | {"post_scale": Tensor, "epsilon": 0.0, "post_epsilon": 0.0, "centered": 0}
    | {"gate": 0, "activation": 0, "scale": 1.0, "coarse": 0},
    offsets={"factor": "factor_offset"},
)
def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


@define(
    shapes=lambda call: [(call.ids.shape[0], call.weight.shape[1])],
    derived={"rows": lambda call: call.weight.shape[0], "width": lambda call: call.weight.shape[1]},
)
def embedding(ids: Indices, weight: Weight) -> Tensor:
    return weight[ids]


@define(fused={"residual": Tensor})
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalizes each run of len(weight) values: the whole row, or each head."""
    runs = x.unflatten(1, (-1, len(weight)))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + epsilon) * weight).flatten(1)


@define(shapes=lambda call: [(call.x.shape[0], call.stop - call.start)])
def columns(x: Tensor, start: int, stop: int) -> Tensor:
    """One part of a fused projection. Kernels can read it in place."""
    return x[:, start:stop].clone(memory_format=torch.contiguous_format)


def split(x: Tensor, widths: Iterable[int]) -> list[Tensor]:
    return [columns(x, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


SILU, GELU_TANH, RELU, GELU = 1, 2, 3, 4  # the activations that kernels have; 0 is none
# For `elementwise`. Each is an ONNX operator, but for the last, which is a form of Gelu.
FUNCTIONS = ("Sin", "Cos", "Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Softplus", "Gelu", "GeluTanh")


def activate(x: Tensor, kind: int) -> Tensor:
    if kind in {GELU, GELU_TANH}:
        return functional.gelu(x, approximate="tanh" if kind == GELU_TANH else "none")
    return functional.silu(x) if kind == SILU else x.relu() if kind == RELU else x


@define()
def activation(x: Tensor, kind: int) -> Tensor:
    return activate(x, kind)


def gated_halves(x: Tensor, kind: int) -> Tensor:
    """The activation of each row's first half, times its second half."""
    first, second = x.chunk(2, dim=1)
    return activate(first, kind) * second


@define(shapes=lambda call: [(call.x.shape[0], call.x.shape[1] // 2)])
def gate(x: Tensor, kind: int) -> Tensor:
    return gated_halves(x, kind)


@define()
def elementwise(x: Tensor, function: int) -> Tensor:
    """This and `batch_matmul` replace the stock operators that are not batch-invariant."""
    name = FUNCTIONS[function].lower()
    if name == "gelutanh":
        return activate(x, GELU_TANH)
    return getattr(torch if hasattr(torch, name) else functional, name)(x)


@define(shapes=lambda call: [(*call.a.shape[:-1], call.b.shape[-1])])
def batch_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@define()
def sinkhorn(x: Tensor, rounds: int, epsilon: float) -> Tensor:
    """From square matrices of scores to weights whose columns, and nearly whose rows, sum to 1."""
    x = x.softmax(2) + epsilon
    for axis in (1, *(2, 1) * (rounds - 1)):
        x = x / (x.sum(axis, keepdim=True) + epsilon)
    return x


@define()
def tap(x: Tensor, index: int) -> Tensor:
    """Marks a value for capture, so that it can be found in the graph."""
    return x.clone()
