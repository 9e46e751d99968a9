"""Activations and the feed-forward blocks."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from edgellm import ops
from edgellm.models.layers.weighted import Linear
from edgellm.models.unsupported import unsupported

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS = {"silu": ops.SILU, "swish": ops.SILU, "relu": ops.RELU, "gelu": ops.GELU}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], ops.GELU_TANH)
_IN_TORCH: dict[int, Activation] = {
    ops.SILU: functional.silu,
    ops.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    ops.RELU: functional.relu,
    ops.GELU: functional.gelu,
}


def activation(config: object, option: str, name: str | None = None) -> int:
    """The ops' code for the activation that an option names, or for `name`."""
    name = getattr(config, option) if name is None else name
    if name not in _ACTIVATIONS:
        raise unsupported(option, name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def torch_activation(config: object, kind: int | str) -> Activation:
    """For one of the ops' codes, or for the activation that an option names."""
    return _IN_TORCH[kind if isinstance(kind, int) else activation(config, kind)]


class GatedMlp(nn.Module):
    def __init__(self, hidden: int, inner: int, activation: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self.down_proj = Linear(inner, hidden, bias=bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.gate(self.gate_up_proj(x), self.activation))


class PlainMlp(nn.Module):
    def __init__(self, hidden: int, inner: int, activation: int, *, bias: bool = False) -> None:
        super().__init__()
        self.up, self.down = Linear(hidden, inner, bias=bias), Linear(inner, hidden, bias=bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.activation(self.up(x), self.activation))


class PreNormBlock(nn.Module):
    """Attention and a GELU MLP, each after a LayerNorm."""

    def __init__(self, attention: nn.Module, hidden: int, inner: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(hidden)
        self.attention = attention
        self.mlp_norm = nn.LayerNorm(hidden)
        self.mlp = PlainMlp(hidden, inner, ops.GELU, bias=True)

    def forward(self, x: Tensor, *arguments: object) -> Tensor:
        x = x + self.attention(self.attention_norm(x), *arguments)
        return x + self.mlp(self.mlp_norm(x))
