"""Qwen2 and Qwen2.5: biases on Q, K and V, and an optional window on the later layers."""

from transformers import Qwen2Config

from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, layer_cache


class Model(Decoder):
    config_class = Qwen2Config

    def block(self, config: Qwen2Config, layer: int) -> Block:
        cache = layer_cache(config, layer)
        heads = config.num_attention_heads
        attention = SelfAttention(config.hidden_size, heads, cache, qkv_bias=True)
        return Block(config, attention, gated_mlp(config, config.intermediate_size))
