"""Mixtral: Mistral with experts in every layer."""

from transformers import MixtralConfig

from edgellm.models.layers.decoder import Block, Decoder, kv_cache, self_attention
from edgellm.models.layers.experts import Router, SparseMlp
from edgellm.models.layers.mlp import activation


class Model(Decoder):
    config_class = MixtralConfig
    refused_options = ("layer_types",)
    key_renames = (
        (r"\.router\.", ".gate."),
        (r"\.mlp\.", ".block_sparse_moe."),
        (r"\.gate_proj\.", ".w1."),
        (r"\.up_proj\.", ".w3."),
        (r"\.down_proj\.", ".w2."),
    )

    def block(self, config: MixtralConfig, layer: int) -> Block:
        cache = kv_cache(config, layer, config.sliding_window)
        router = Router(config.hidden_size, config.num_local_experts, config.num_experts_per_tok)
        mlp = SparseMlp(router, config.intermediate_size, activation(config, "hidden_act"))
        return Block(config, self_attention(config, cache), mlp)
