"""Qwen3: an RMS norm on each Q and K head, before the rotation."""

from transformers import Qwen3Config

from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, Decoder, kv_cache, layer_window
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.layers.weighted import RmsNorm


class Model(Decoder):
    config_class = Qwen3Config

    def __init__(self, config: Qwen3Config) -> None:
        hidden, activate = config.hidden_size, activation(config, "hidden_act")

        def block(layer: int) -> Block:
            attention = SelfAttention(
                hidden,
                config.num_attention_heads,
                kv_cache(config, layer, layer_window(config, layer)),
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
                head_norm=lambda size: RmsNorm(size, config.rms_norm_eps),
            )
            return Block(config, attention, GatedMlp(hidden, config.intermediate_size, activate))

        super().__init__(config, block)
