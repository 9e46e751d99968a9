"""DeBERTa 2 and 3: distances in log buckets, and an optional convolution beside the first layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DebertaV2Config

from edgellm.models.language_model import renames
from edgellm.models.layers.disentangled import Deberta, DisentangledAttention, relative_positions
from edgellm.models.layers.encoder import EncoderBlock, Sizes
from edgellm.models.layers.mlp import torch_activation
from edgellm.models.layers.weighted import parameter
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported

_NAMES = {
    "layers.N.attention.q": "encoder.layer.N.attention.self.query_proj",
    "layers.N.attention.k": "encoder.layer.N.attention.self.key_proj",
    "layers.N.attention.v": "encoder.layer.N.attention.self.value_proj",
    "layers.0.conv_norm": "encoder.conv.LayerNorm",
    "layers.0.conv": "encoder.conv.conv",
}


class Convolution(nn.Module):
    """Centred on each token, and blind to the texts that are packed beside it."""

    def __init__(self, hidden: int, width: int, groups: int) -> None:
        super().__init__()
        if width % 2 == 0:
            raise unsupported("conv_kernel_size", width, "odd sizes")
        self.weight, self.bias = parameter(hidden, hidden // groups, width), parameter(hidden)
        self.groups, self.reach = groups, width // 2

    def forward(self, x: Tensor, step: Step) -> Tensor:
        assert step.spans is not None
        padded, y = functional.pad(x, (0, 0, self.reach, self.reach)), self.bias
        for tap, weight in enumerate(self.weight.unbind(2)):
            place = step.positions + (tap - self.reach)
            inside = ((place >= 0) & (place < step.spans)).float()[:, None]
            shifted = padded[tap : tap - 2 * self.reach or None] * inside
            by_group = shifted.unflatten(1, (self.groups, -1)).transpose(0, 1)
            convolved = by_group @ weight.unflatten(0, (self.groups, -1)).mT
            y = y + convolved.transpose(0, 1).flatten(1)
        return y


class ConvolvedBlock(EncoderBlock):
    def __init__(self, config: DebertaV2Config, sizes: Sizes, attention: nn.Module) -> None:
        super().__init__(sizes, attention)
        groups = getattr(config, "conv_groups", 1)
        self.conv = Convolution(sizes.hidden, config.conv_kernel_size, groups)
        self.conv_norm = sizes.norm()
        plain = getattr(config, "conv_act", "tanh") == "tanh"
        self.activate = torch.tanh if plain else torch_activation(config, "conv_act")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.conv_norm(super().forward(x, step) + self.activate(self.conv(x, step)))


def _log_buckets(distance: Tensor, count: int, farthest: int) -> Tensor:
    """Exact up to half the count, and then in equal ratios up to `farthest`."""
    near = count // 2
    widest = distance.new_tensor((farthest - 1) / near, dtype=torch.float32)
    ratios = (distance.abs() / near).clamp(min=1).log() / widest.log()
    far = ((ratios * (near - 1)).ceil() + near) * distance.sign()
    return torch.where(distance.abs() <= near, distance, far)


class Model(Deberta):
    config_class = DebertaV2Config
    key_renames = renames(Deberta.names | _NAMES)
    # With share_att_key, the published checkpoints still keep these.
    unused_keys = rf"{Deberta.unused_keys}|.*\.pos_(key|query)_proj\..*"

    def block(self, config: DebertaV2Config, sizes: Sizes, layer: int) -> EncoderBlock:
        buckets, span = relative_positions(config)
        if (count := getattr(config, "position_buckets", -1)) > 0:
            buckets, span = _log_buckets(buckets, count, span), count
        prefix = "" if getattr(config, "share_att_key", False) else "pos_"
        name = f"encoder.layer.{layer}.attention.self.{prefix}"
        projections = [(f"{name}key_proj", True), (f"{name}query_proj", True)]
        attention = DisentangledAttention(config, buckets, 2 * span, projections)
        if layer == 0 and getattr(config, "conv_kernel_size", 0) > 0:
            return ConvolvedBlock(config, sizes, attention)
        return EncoderBlock(sizes, attention)
