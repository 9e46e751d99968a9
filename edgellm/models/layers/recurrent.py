"""Fixed state, the causal convolution, and the Mamba layer that several families share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.state import KvDtype, RecurrentState
from edgellm.models.layers.weighted import Linear, parameter, register_computed
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import unsupported

# State does not grow, so nothing in such a model limits its length. A reply still needs an end.
CONTEXT = 1 << 20


class RecurrentCache(nn.Module):
    """Declares a tensor of fixed size that lives in the step's state."""

    def __init__(self, name: str, *shape: int) -> None:
        super().__init__()
        self.spec = RecurrentState(name, shape)

    def specs(self, dtype: KvDtype) -> list[RecurrentState]:
        return [self.spec]

    def forward(
        self, op: Callable[..., tuple[Tensor, Tensor]], x: Tensor, step: Step, *arguments: object
    ) -> Tensor:
        name = self.spec.name
        y, step.state[name] = op(x, step.state[name], step.slots, step.positions, *arguments)
        return y


class Delay(nn.Module):
    """Each token gets the input from `back` tokens earlier, or zeros."""

    taps: Tensor

    def __init__(self, name: str, channels: int, back: int) -> None:
        super().__init__()
        self.history = RecurrentCache(name, back, channels)
        register_computed(self, taps=torch.eye(back + 1, 1, device="cpu").repeat(1, channels))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.history(ops.causal_conv, x, step, self.taps, None, 0)


class CausalConv(nn.Module):
    """Depthwise, and followed by an activation."""

    def __init__(self, layer: int, channels: int, width: int, bias: bool, activation: int) -> None:
        super().__init__()
        if width < 2:
            raise unsupported("the convolution's width", width, "2 or more")
        self.weight = parameter(channels, 1, width)
        self.bias = parameter(channels) if bias else None
        self.history = RecurrentCache(f"inputs.{layer}", width - 1, channels)
        self.activation = activation

    def forward(self, x: Tensor, step: Step) -> Tensor:
        taps = self.weight.flatten(1).T
        return self.history(ops.causal_conv, x, step, taps, self.bias, self.activation)


class MambaMixer(nn.Module):
    """Mamba 1. `norm` makes the norms that some families put on dt, B and C."""

    def __init__(
        self,
        layer: int,
        conv: CausalConv,
        *,
        hidden: int,
        size: int,
        rank: int,
        bias: bool,
        norm: Callable[[int], nn.Module] = nn.Identity,
    ) -> None:
        super().__init__()
        channels = len(conv.weight)
        self.in_proj = Linear(hidden, 2 * channels, bias=bias)
        self.conv1d = conv
        # Small, and an error in either stays in the state.
        self.x_proj = Linear(channels, rank + 2 * size, sensitive=True)
        self.dt_proj = Linear(rank, channels, bias=True, sensitive=True)
        self.widths = (rank, size, size)
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = map(norm, self.widths)
        self.A_log, self.D = parameter(channels, size), parameter(channels)
        self.out_proj = Linear(channels, hidden, bias=bias)
        self.cache = RecurrentCache(f"scan.{layer}", channels, size)

    def forward(self, x: Tensor, step: Step, logit_indices: Indices) -> Tensor:
        """Every token advances the state. Only those at `logit_indices` get an output."""
        x, gate = ops.split(self.in_proj(x), [len(self.D)] * 2)
        x = self.conv1d(x, step)
        dt, b, c = ops.split(self.x_proj(x), self.widths)
        dt = self.dt_proj(self.dt_layernorm(dt))
        b, c = self.b_layernorm(b), self.c_layernorm(c)
        operands = (-self.A_log.exp(), b, c, dt, None, self.D, gate, 0.0, float("inf"))
        y = self.cache(ops.selective_scan, x, step, *operands)
        return self.out_proj(select(y, logit_indices))
