"""Llama 1 to 3, and models in its format such as SmolLM2."""

from transformers import LlamaConfig

from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, Decoder, kv_cache
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.unsupported import refuse_options


class Model(Decoder):
    config_class = LlamaConfig

    def __init__(self, config: LlamaConfig) -> None:
        refuse_options(config, "sliding_window")
        hidden, activate = config.hidden_size, activation(config, "hidden_act")

        def block(layer: int) -> Block:
            attention = SelfAttention(
                hidden,
                config.num_attention_heads,
                kv_cache(config, layer, None),
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
            )
            return Block(
                config,
                attention,
                GatedMlp(hidden, config.intermediate_size, activate, bias=config.mlp_bias),
            )

        super().__init__(config, block)
