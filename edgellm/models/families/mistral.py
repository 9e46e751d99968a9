"""Mistral: Llama with one sliding window for every layer."""

from transformers import MistralConfig

from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, kv_cache, self_attention


class Model(Decoder):
    config_class = MistralConfig
    refused_options = ("layer_types",)

    def block(self, config: MistralConfig, layer: int) -> Block:
        attention = self_attention(config, kv_cache(config, layer, config.sliding_window))
        return Block(config, attention, gated_mlp(config, config.intermediate_size))
