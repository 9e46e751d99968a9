"""Qwen3-MoE: Qwen3's attention, with experts in the layers that the config names."""

from torch import nn
from transformers import Qwen3MoeConfig

from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, kv_cache, self_attention
from edgellm.models.layers.experts import Router, SparseMlp
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.weighted import RmsNorm


def _mlp(config: Qwen3MoeConfig, layer: int) -> nn.Module:
    hidden, count = config.hidden_size, config.num_experts
    dense = layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step
    if dense or not count:
        return gated_mlp(config, config.intermediate_size)
    router = Router(hidden, count, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    return SparseMlp(router, config.moe_intermediate_size, activation(config, "hidden_act"))


class Model(Decoder):
    config_class = Qwen3MoeConfig
    key_renames = ((r"\.router\.", ".gate."),)

    def block(self, config: Qwen3MoeConfig, layer: int) -> Block:
        cache = kv_cache(config, layer, config.sliding_window)
        attention = self_attention(config, cache, config.attention_bias, RmsNorm)
        return Block(config, attention, _mlp(config, layer))
