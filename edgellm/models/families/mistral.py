"""Mistral: Llama with one sliding window for every layer."""

from transformers import MistralConfig

from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, kv_cache, self_attention
from edgellm.models.unsupported import refuse_options


class Model(Decoder):
    config_class = MistralConfig

    def __init__(self, config: MistralConfig) -> None:
        refuse_options(config, "layer_types")

        def block(layer: int) -> Block:
            attention = self_attention(config, kv_cache(config, layer, config.sliding_window))
            return Block(config, attention, gated_mlp(config, config.intermediate_size))

        super().__init__(config, block)
