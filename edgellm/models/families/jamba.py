"""Jamba: Mamba layers with a few of attention, which has no positions, and experts in some."""

from torch import Tensor, nn
from transformers import JambaConfig

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import kv_cache
from edgellm.models.layers.experts import Experts, Router, SparseMlp
from edgellm.models.layers.mlp import GatedMlp, activation, kernel_activation
from edgellm.models.layers.recurrent import CausalConv, MambaMixer
from edgellm.models.layers.weighted import RmsNorm, logits, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import refuse_options


class Block(nn.Module):
    def __init__(self, config: JambaConfig, layer: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        kind = kernel_activation("hidden_act", config.hidden_act)

        def norm(size: int) -> RmsNorm:
            return RmsNorm(size, config.rms_norm_eps)

        self.input_layernorm = norm(hidden)
        self.attends = config.layers_block_type[layer] == "attention"
        if self.attends:
            cache = kv_cache(config, layer, None)
            self.self_attn = SelfAttention(hidden, config.num_attention_heads, cache)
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
            self.feed_forward = SparseMlp(router, Experts(count, hidden, inner, kind))
        else:
            self.feed_forward = GatedMlp(hidden, inner, activation(config, "hidden_act"))

    def forward(self, x: Tensor, step: Step, keep: Tensor | None) -> Tensor:
        y = self.input_layernorm(x)
        y = self.self_attn(y, step, None, keep) if self.attends else self.mamba(y, step, keep)
        x = select(x, keep) + y
        return x + self.feed_forward(self.pre_ff_layernorm(x))


class Model(LanguageModel):
    config_class = JambaConfig

    def __init__(self, config: JambaConfig) -> None:
        super().__init__()
        refuse_options(config, "sliding_window")
        self.embed_tokens, self.lm_head = table_and_head(
            config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.final_layernorm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, step, wanted if layer is self.layers[-1] else None)
        return logits(self.final_layernorm(x), self.embed_tokens, self.lm_head)
