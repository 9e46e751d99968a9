"""Qwen3: an RMS norm on each Q and K head, before the rotation."""

from transformers import Qwen3Config

from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, layer_cache, self_attention
from edgellm.models.layers.weighted import RmsNorm


class Model(Decoder):
    config_class = Qwen3Config

    def block(self, config: Qwen3Config, layer: int) -> Block:
        cache = layer_cache(config, layer)
        attention = self_attention(config, cache, config.attention_bias, RmsNorm)
        return Block(config, attention, gated_mlp(config, config.intermediate_size))
