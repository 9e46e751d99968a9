"""The stack of Mamba 1 and 2: one mixer to a layer, with no feed-forward block."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.mlp import kernel_activation
from edgellm.models.layers.recurrent import CONTEXT, CausalConv
from edgellm.models.layers.weighted import RmsNorm, logits, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported


class MixerBlock(nn.Module):
    def __init__(self, config: Any, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.mixer = RmsNorm(config.hidden_size, config.layer_norm_epsilon), mixer

    def forward(self, x: Tensor, step: Step, keep: Tensor | None) -> Tensor:
        return select(x, keep) + self.mixer(self.norm(x), step, keep)


class Backbone(LanguageModel):
    key_prefixes = ("backbone.", "")
    table_name = "embeddings.weight"
    key_renames = ((r"^embeddings\.", "embedding."),)

    def __init__(self, config: Any, mixer: Callable[[int], nn.Module]) -> None:
        super().__init__()
        if not getattr(config, "rms_norm", True):
            raise unsupported("rms_norm", False)
        self.embeddings, self.lm_head = table_and_head(
            config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(MixerBlock(config, mixer(layer)) for layer in layers)
        self.norm_f = RmsNorm(config.hidden_size, config.layer_norm_epsilon)
        self.vocab_size, self.context = config.vocab_size, CONTEXT

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x = self.embeddings(ids)
        for layer in self.layers:
            x = layer(x, step, wanted if layer is self.layers[-1] else None)
        return logits(self.norm_f(x), self.embeddings, self.lm_head)


def convolution(config: Any, layer: int, channels: int) -> CausalConv:
    activation = kernel_activation("hidden_act", config.hidden_act)
    return CausalConv(layer, channels, config.conv_kernel, config.use_conv_bias, activation)
