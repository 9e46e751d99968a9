"""The stack of Mamba 1 and 2: one mixer to a layer, with no feed-forward block."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import Mamba2Config, MambaConfig

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.recurrent import CONTEXT, CausalConv
from edgellm.models.layers.weighted import RmsNorm, table_and_head
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import unsupported

Config = MambaConfig | Mamba2Config


class MixerBlock(nn.Module):
    def __init__(self, config: Config, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = RmsNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = mixer

    def forward(self, x: Tensor, step: Step, logit_indices: Indices) -> Tensor:
        return select(x, logit_indices) + self.mixer(self.norm(x), step, logit_indices)


class Backbone(LanguageModel):
    key_prefixes = ("backbone.", "")
    table_name = "embeddings.weight"
    key_renames = ((r"^embeddings\.", "embedding."),)
    mixer: Callable[..., nn.Module]  # makes a layer's mixer from the config and its index

    def __init__(self, config: Config) -> None:
        super().__init__()
        if not getattr(config, "rms_norm", True):
            raise unsupported("rms_norm", False)
        tied = config.tie_word_embeddings
        self.embeddings, self.lm_head = table_and_head(config.vocab_size, config.hidden_size, tied)
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(MixerBlock(config, self.mixer(config, i)) for i in layers)
        self.norm_f = RmsNorm(config.hidden_size, config.layer_norm_epsilon)
        self.context = CONTEXT

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        for layer in self.layers:
            x = layer(x, step, logit_indices if layer is self.layers[-1] else None)
        return self.lm_logits(self.norm_f(x))


def convolution(config: Config, layer: int, channels: int) -> CausalConv:
    kind = activation(config, "hidden_act")
    return CausalConv(layer, channels, config.conv_kernel, config.use_conv_bias, kind)
