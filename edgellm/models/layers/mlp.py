"""Activations and the gated feed-forward block."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from edgellm.models import ops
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
_IN_KERNELS = {functional.silu: ops.SILU, _gelu_tanh: ops.GELU_TANH, functional.relu: ops.RELU}


def activation(config: object, option: str) -> Callable[[Tensor], Tensor]:
    name = getattr(config, option)
    if name not in _ACTIVATIONS:
        raise unsupported(option, name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def kernel_activation(option: str, name: str) -> int:
    """For the ops that apply their own activation."""
    kinds = {key: _IN_KERNELS[f] for key, f in _ACTIVATIONS.items() if f in _IN_KERNELS}
    if name not in kinds:
        raise unsupported(option, name, ", ".join(kinds))
    return kinds[name]


class GatedMlp(nn.Module):
    def __init__(
        self, hidden: int, inner: int, activate: Callable[[Tensor], Tensor], *, bias: bool = False
    ) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self.down_proj = Linear(inner, hidden, bias=bias)
        self.activate = activate
        self.gate = _IN_KERNELS.get(activate)

    def forward(self, x: Tensor) -> Tensor:
        both = self.gate_up_proj(x)
        if self.gate:
            return self.down_proj(ops.gate(both, self.gate))
        gate, up = ops.split(both, self.gate_up_proj.parts.values())
        return self.down_proj(self.activate(gate) * up)
