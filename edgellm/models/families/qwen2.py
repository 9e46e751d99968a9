"""Qwen2 and Qwen2.5: biases on Q, K and V, and an optional window on the later layers."""

from transformers import Qwen2Config

from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, Decoder, kv_cache, layer_window
from edgellm.models.layers.mlp import GatedMlp, activation


class Model(Decoder):
    config_class = Qwen2Config

    def __init__(self, config: Qwen2Config) -> None:
        hidden, activate = config.hidden_size, activation(config, "hidden_act")

        def block(layer: int) -> Block:
            attention = SelfAttention(
                hidden,
                config.num_attention_heads,
                kv_cache(config, layer, layer_window(config, layer)),
                qkv_bias=True,
            )
            return Block(config, attention, GatedMlp(hidden, config.intermediate_size, activate))

        super().__init__(config, block)
