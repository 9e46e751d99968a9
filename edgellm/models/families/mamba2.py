"""Mamba2: one decay for each head, B and C for each group, and a norm after the gate."""

from torch import Tensor, nn
from transformers import Mamba2Config

from edgellm import ops
from edgellm.models.layers.backbone import Backbone, convolution
from edgellm.models.layers.recurrent import RecurrentCache
from edgellm.models.layers.weighted import Linear, RmsNorm, parameter
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import check_divisor


class GroupNorm(nn.Module):
    """An RMS norm of each group, with a weight for every channel."""

    def __init__(self, channels: int, groups: int, epsilon: float) -> None:
        super().__init__()
        self.unweighted = RmsNorm(channels // groups, epsilon, learned=False)
        self.weight = parameter(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.unweighted(x) * self.weight


class Mixer(nn.Module):
    def __init__(self, config: Mamba2Config, layer: int) -> None:
        super().__init__()
        hidden, heads, groups = config.hidden_size, config.num_heads, config.n_groups
        check_divisor("n_groups", groups, heads)
        channels, shared = heads * config.head_dim, groups * config.state_size
        self.convolved = (channels, shared, shared)
        self.projected = (channels, sum(self.convolved), heads)
        self.in_proj = Linear(hidden, sum(self.projected), bias=config.use_bias)
        self.conv1d = convolution(config, layer, sum(self.convolved))
        self.dt_bias, self.A_log, self.D = (parameter(heads) for _ in range(3))
        self.dt_min, self.dt_max = map(float, config.time_step_limit)
        self.cache = RecurrentCache(f"scan.{layer}", channels, config.state_size)
        self.norm = GroupNorm(channels, groups, config.layer_norm_epsilon)
        self.out_proj = Linear(channels, hidden, bias=config.use_bias)

    def forward(self, x: Tensor, step: Step, logit_indices: Indices) -> Tensor:
        gate, x, dt = ops.split(self.in_proj(x), self.projected)
        x, b, c = ops.split(self.conv1d(x, step), self.convolved)
        a = -self.A_log.exp()[:, None]
        operands = (a, b, c, dt, self.dt_bias, self.D, gate, self.dt_min, self.dt_max)
        y = self.cache(ops.selective_scan, x, step, *operands)
        return self.out_proj(self.norm(select(y, logit_indices)))


class Model(Backbone):
    config_class = Mamba2Config
    mixer = Mixer
