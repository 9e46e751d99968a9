"""Gemma 3's text model."""

from torch import Tensor
from transformers import Gemma3TextConfig

from edgellm import ops
from edgellm.models.layers.decoder import layer_cache, self_attention
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.layers.sandwich import SandwichBlock, SandwichDecoder
from edgellm.models.layers.weighted import RmsNorm


class OffsetNorm(RmsNorm):
    """The stored weight is the distance from one."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, 1 + self.weight, self.epsilon)


class Model(SandwichDecoder):
    config_class = Gemma3TextConfig
    refused_options = ("attn_logit_softcapping",)
    towers = (("vision", r"(model\.)?(vision_tower|multi_modal_projector)\..*"),)
    norm_class = OffsetNorm

    def __init__(self, config: Gemma3TextConfig) -> None:
        super().__init__(config, lambda _: config.head_dim)

    def block(self, config: Gemma3TextConfig, layer: int) -> SandwichBlock:
        cache = layer_cache(config, layer)
        cache.scale = config.query_pre_attn_scalar**-0.5
        attention = self_attention(config, cache, config.attention_bias, OffsetNorm)
        kind = activation(config, "hidden_activation")
        mlp = GatedMlp(config.hidden_size, config.intermediate_size, kind)
        return SandwichBlock(config, OffsetNorm, attention, mlp)
