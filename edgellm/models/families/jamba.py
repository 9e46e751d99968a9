"""Jamba: Mamba layers with a few of attention, which has no positions, and experts in some."""

from functools import partial

from torch import Tensor, nn
from transformers import JambaConfig

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.decoder import kv_cache, self_attention
from edgellm.models.layers.experts import Router, SparseMlp
from edgellm.models.layers.mlp import GatedMlp, activation
from edgellm.models.layers.recurrent import CausalConv, MambaMixer
from edgellm.models.layers.weighted import RmsNorm, table_and_head
from edgellm.models.step import Indices, Step, select


class Block(nn.Module):
    def __init__(self, config: JambaConfig, layer: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        kind = activation(config, "hidden_act")
        norm = partial(RmsNorm, epsilon=config.rms_norm_eps)
        self.input_layernorm = norm(hidden)
        self.attends = config.layers_block_type[layer] == "attention"
        if self.attends:
            self.self_attn = self_attention(config, kv_cache(config, layer))
        else:
            channels = config.mamba_expand * hidden
            self.mamba = MambaMixer(
                layer,
                CausalConv(layer, channels, config.mamba_d_conv, config.mamba_conv_bias, kind),
                hidden=hidden,
                size=config.mamba_d_state,
                rank=int(config.mamba_dt_rank),
                bias=config.mamba_proj_bias,
                norm=norm,
            )
        self.pre_ff_layernorm = norm(hidden)
        self.feed_forward: nn.Module
        if (count := config.layers_num_experts[layer]) > 1:
            router = Router(hidden, count, config.num_experts_per_tok, renormalize=False)
            self.feed_forward = SparseMlp(router, inner, kind)
        else:
            self.feed_forward = GatedMlp(hidden, inner, kind)

    def forward(self, x: Tensor, step: Step, logit_indices: Indices) -> Tensor:
        y = self.input_layernorm(x)
        if self.attends:
            y = self.self_attn(y, step, None, logit_indices)
        else:
            y = self.mamba(y, step, logit_indices)
        x = select(x, logit_indices) + y
        return x + self.feed_forward(self.pre_ff_layernorm(x))


class Model(LanguageModel):
    config_class = JambaConfig
    refused_options = ("sliding_window",)

    def __init__(self, config: JambaConfig) -> None:
        super().__init__()
        sizes = (config.vocab_size, config.hidden_size)
        self.embed_tokens, self.lm_head = table_and_head(*sizes, config.tie_word_embeddings)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.final_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.context = config.max_position_embeddings

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step)
        for layer in self.layers:
            x = layer(x, step, logit_indices if layer is self.layers[-1] else None)
        return self.lm_logits(self.final_layernorm(x))
