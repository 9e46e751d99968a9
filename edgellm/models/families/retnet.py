"""RetNet, in the layout of the `yet-another-retnet` package. docs/layouts.md gives the layout."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.mlp import torch_activation
from edgellm.models.layers.recurrent import CONTEXT, RecurrentCache
from edgellm.models.layers.weighted import Embedding, Linear, register_computed
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_HEAD_NORM_EPSILON = 1e-6


class Config(FamilyConfig, frozen=True, kw_only=True):
    num_tokens: Size
    d_model: Size = 512
    nhead: Size = 8
    num_layers: Layers = 6
    dim_feedforward: Size = 2048
    activation: str = "swish"
    norm_first: bool = True
    layer_norm_eps: float = 1e-6
    dropout: float = 0.0  # only for training


class Retention(nn.Module):
    """Linear attention whose state decays, at a different rate in each head."""

    thetas: Tensor
    log_decays: Tensor

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        width, self.head_size = config.d_model, config.d_model // config.nhead
        parts = dict.fromkeys(["q_proj", "k_proj", "v_proj", "g_proj"], width)
        self.in_proj = Linear(width, parts, bias=True)
        self.out_proj = Linear(width, width, bias=True)
        self.register_buffer("thetas", torch.empty(self.head_size))
        rates = torch.linspace(-math.log(32), -math.log(512), config.nhead, device="cpu").exp()
        register_computed(self, log_decays=(1 - rates).log()[:, None])
        self.cache = RecurrentCache(f"scan.{layer}", width, self.head_size)
        self.activate = torch_activation(config, "activation")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v, gate = self.in_proj.split(x)
        angles = step.positions.float()[:, None, None] * self.thetas
        q, k = (self._rotate(part, angles.cos(), angles.sin()) for part in (q, k))
        operands = (self.log_decays, k * self.head_size**-0.5, q, None, None, None, None, 0.0, 0.0)
        y = self.cache(ops.selective_scan, v, step, *operands).unflatten(1, (-1, self.head_size))
        y = functional.layer_norm(y, [self.head_size], eps=_HEAD_NORM_EPSILON)
        return self.out_proj(y.flatten(1) * self.activate(gate))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotates adjacent pairs, where `ops.rotary` pairs the halves of a head."""
        pairs = x.unflatten(1, (-1, self.head_size // 2, 2))
        rotated = torch.cat([-pairs[..., 1:], pairs[..., :1]], dim=3)
        return (pairs.flatten(2) * cos + rotated.flatten(2) * sin).flatten(1)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.retention = Retention(config, layer)
        self.norm2 = nn.LayerNorm(config.d_model, config.layer_norm_eps)
        self.linear1 = Linear(config.d_model, config.dim_feedforward, bias=True)
        self.linear2 = Linear(config.dim_feedforward, config.d_model, bias=True)
        self.activate = torch_activation(config, "activation")
        self.norm_first = config.norm_first

    def forward(self, x: Tensor, step: Step) -> Tensor:
        if self.norm_first:
            x = x + self.retention(self.norm1(x), step)
            return x + self._feed_forward(self.norm2(x))
        x = x + self.norm1(self.retention(x, step))
        return x + self.norm2(self._feed_forward(x))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.activate(self.linear1(x)))


class Model(LanguageModel):
    config_class = Config
    key_prefixes = ("decoder.", "")
    table_name, head_name = "embedding.weight", "out.weight"

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.d_model % (2 * config.nhead):
            raise unsupported("nhead", config.nhead, "counts that give heads of an even size")
        self.embedding = Embedding(config.num_tokens, config.d_model)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.out = Linear(config.d_model, config.num_tokens, bias=True, sensitive=True)
        self.context = CONTEXT

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = run_layers(self.layers, self.input_embeddings(ids, step), step)
        return self.out(select(x, logit_indices))
