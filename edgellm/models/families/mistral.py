"""Mistral: Llama with one sliding window for every layer."""

from transformers import MistralConfig

from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, Decoder, kv_cache
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.unsupported import refuse_options


class Model(Decoder):
    config_class = MistralConfig

    def __init__(self, config: MistralConfig) -> None:
        refuse_options(config, "layer_types")
        hidden, activate = config.hidden_size, activation(config, "hidden_act")

        def block(layer: int) -> Block:
            attention = SelfAttention(
                hidden,
                config.num_attention_heads,
                kv_cache(config, layer, config.sliding_window),
            )
            return Block(config, attention, GatedMlp(hidden, config.intermediate_size, activate))

        super().__init__(config, block)
