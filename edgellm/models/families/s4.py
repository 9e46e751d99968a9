"""S4, diagonal or diagonal plus low rank. docs/layouts.md gives the layout and the equations."""

from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.recurrent import CONTEXT, RecurrentCache
from edgellm.models.layers.weighted import Derived, Linear, parameter, table_and_head
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported


class Config(FamilyConfig, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Layers
    state_size: Annotated[int, Meta(ge=2, multiple_of=2)] = 64
    rank: Annotated[int, Meta(ge=0, le=64)] = 0
    discretization: Literal["zoh", "bilinear"] = "bilinear"
    layer_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False


class System(Derived):
    """The continuous system of each channel, discretized once, in float64.

    Of each conjugate pair of modes only one is kept, so a sum over all is twice a real part.
    """

    def __init__(self, config: Config) -> None:
        channels, modes, self.rank = config.hidden_size, config.state_size // 2, config.rank
        sources: dict[str, tuple[int, ...]] = {"log_dt": (channels,)}
        sources |= dict.fromkeys(["log_A_real", "A_imag"], (channels, modes))
        sources |= dict.fromkeys(["B", "C"], (channels, modes, 2))
        if self.rank:
            sources["P"] = (self.rank, channels, modes, 2)
        super().__init__(sources, channels, 3 + 2 * self.rank, 2 * modes)
        self.zero_order_hold = config.discretization == "zoh"

    def derive(self, sources: dict[str, Tensor]) -> Tensor:
        values = {name: tensor.double() for name, tensor in sources.items()}
        step = values["log_dt"].exp()[:, None, None]
        a = torch.complex(-values["log_A_real"].exp(), values["A_imag"])[:, None]
        b, c = (torch.view_as_complex(values[name])[:, None] for name in "BC")
        if self.zero_order_hold:
            rows = [(step * a).exp(), 2 * c.conj(), b * (step * a).expm1() / a]
            return _as_real(torch.cat(rows, dim=1)).float()

        # With M = (1 - step A / 2)^-1, the state is multiplied by 2M - 1 and takes in step M B.
        # By Woodbury's identity M is `diagonal`, less the sum of left * (right . state).
        diagonal = 1 / (1 - step * a / 2)
        p = torch.view_as_complex(values["P"]).transpose(0, 1) if self.rank else b[:, :0]
        left, right = _as_real(diagonal * p), 2 * _as_real(p * diagonal.conj())
        core = 2 / step * torch.eye(self.rank) + right @ _as_real(p).mT
        right = torch.linalg.solve(core, right)
        inputs = step * (_as_real(diagonal * b) - _as_real(b) @ right.mT @ left)
        ends = _as_real(torch.cat([2 * diagonal - 1, 2 * c.conj()], dim=1))
        return torch.cat([ends, inputs, -2 * left, right], dim=1).float()


def _as_real(modes: Tensor) -> Tensor:
    return torch.cat([modes.real, modes.imag], dim=-1)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.width = width = config.hidden_size
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.kernel = System(config)
        self.D = parameter(width)
        self.cache = RecurrentCache(f"scan.{layer}", width, config.state_size)
        self.output_linear = Linear(width, 2 * width, bias=True)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        u = self.norm(x)
        y = self.cache(ops.modal_scan, u, step, self.kernel.value) + self.D * u
        value, gate = ops.split(self.output_linear(functional.gelu(y)), [self.width] * 2)
        return x + value * gate.sigmoid()


class Model(LanguageModel):
    config_class = Config
    key_prefixes = ("",)
    table_name = "embedding.weight"

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.rank and config.discretization == "zoh":
            raise unsupported("discretization", "zoh", "only bilinear, with a rank above 0")
        tied = config.tie_word_embeddings
        self.embedding, self.lm_head = table_and_head(config.vocab_size, config.hidden_size, tied)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.context = CONTEXT
