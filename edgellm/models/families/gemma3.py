"""Gemma 3's text model."""

from typing import Any

from torch import Tensor
from transformers import Gemma3TextConfig

from edgellm import ops
from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import kv_cache, layer_window
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.layers.sandwich import SandwichBlock, SandwichDecoder
from edgellm.models.layers.weighted import RmsNorm
from edgellm.models.step import Step
from edgellm.models.unsupported import refuse_options


class OffsetNorm(RmsNorm):
    """The stored weight is the distance from one."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, 1 + self.weight, self.epsilon)


class Model(SandwichDecoder):
    config_class = Gemma3TextConfig
    towers = (("vision", r"(model\.)?(vision_tower|multi_modal_projector)\..*"),)

    def __init__(self, config: Any) -> None:
        refuse_options(config, "attn_logit_softcapping")
        hidden, activate = config.hidden_size, activation(config, "hidden_activation")

        def block(layer: int) -> SandwichBlock:
            attention = SelfAttention(
                hidden,
                config.num_attention_heads,
                kv_cache(config, layer, layer_window(config, layer)),
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
                head_norm=lambda size: OffsetNorm(size, config.rms_norm_eps),
                scale=config.query_pre_attn_scalar**-0.5,
            )
            mlp = GatedMlp(hidden, config.intermediate_size, activate)
            return SandwichBlock(config, OffsetNorm, attention, mlp)

        head_sizes = dict.fromkeys(config.layer_types, config.head_dim)
        super().__init__(config, OffsetNorm, block, head_sizes)

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x, angles = self.embed(ids), self.angles(step)
        for layer, kind in zip(self.layers, self.layer_types, strict=True):
            x = layer(x, step, angles[kind], wanted if layer is self.layers[-1] else None)
        return self.head(x)
