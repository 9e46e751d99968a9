"""Activations and the feed-forward blocks."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from edgellm import ops
from edgellm.models.layers.weighted import Linear
from edgellm.models.unsupported import unsupported

_gelu_tanh = partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
}
_IN_KERNELS = {
    functional.silu: ops.SILU,
    _gelu_tanh: ops.GELU_TANH,
    functional.relu: ops.RELU,
    functional.gelu: ops.GELU,
}


def _named(option: str, name: str) -> Callable[[Tensor], Tensor]:
    if name not in _ACTIVATIONS:
        raise unsupported(option, name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def activation(config: object, option: str) -> Callable[[Tensor], Tensor]:
    return _named(option, getattr(config, option))


def kernel_activation(option: str, name: str) -> int:
    """For the ops that apply their own activation."""
    return _IN_KERNELS[_named(option, name)]


class GatedMlp(nn.Module):
    def __init__(
        self, hidden: int, inner: int, activate: Callable[[Tensor], Tensor], *, bias: bool = False
    ) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self.down_proj = Linear(inner, hidden, bias=bias)
        self.gate = _IN_KERNELS[activate]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.gate(self.gate_up_proj(x), self.gate))


class PlainMlp(nn.Module):
    def __init__(self, hidden: int, inner: int, activation: int, *, bias: bool = False) -> None:
        super().__init__()
        self.up, self.down = Linear(hidden, inner, bias=bias), Linear(inner, hidden, bias=bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.activation(self.up(x), self.activation))
