"""Llama 1 to 3, and models in its format such as SmolLM2."""

from transformers import LlamaConfig

from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, kv_cache, self_attention


class Model(Decoder):
    config_class = LlamaConfig
    refused_options = ("sliding_window",)

    def block(self, config: LlamaConfig, layer: int) -> Block:
        attention = self_attention(config, kv_cache(config, layer), config.attention_bias)
        mlp = gated_mlp(config, config.intermediate_size, config.mlp_bias)
        return Block(config, attention, mlp)
