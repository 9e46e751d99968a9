"""GraniteMoE: Mixtral's shape, with multipliers on embeddings, scores, branches and logits."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import GraniteMoeConfig

from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Decoder, kv_cache
from edgellm.models.layers.experts import Experts, Router
from edgellm.models.layers.mlp import kernel_activation
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import RmsNorm
from edgellm.models.step import Step, select
from edgellm.models.unsupported import refuse_options


class Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        hidden, count = config.hidden_size, config.num_local_experts
        self.input_layernorm = RmsNorm(hidden, config.rms_norm_eps)
        self.self_attn = SelfAttention(
            hidden,
            config.num_attention_heads,
            kv_cache(config, layer, None),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=float(config.attention_multiplier),
        )
        self.post_attention_layernorm = RmsNorm(hidden, config.rms_norm_eps)
        self.router = Router(hidden, count, config.num_experts_per_tok)
        kind = kernel_activation("hidden_act", config.hidden_act)
        self.experts = Experts(count, hidden, config.intermediate_size, kind)
        self.multiplier = float(config.residual_multiplier)

    def forward(self, x: Tensor, step: Step, angles: Angles, keep: Tensor | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles, keep)
        x = select(x, keep) + attended * self.multiplier
        normed = self.post_attention_layernorm(x)
        chosen, shares = self.router(normed)
        return x + self.experts(normed, chosen, shares * self.multiplier)


class Model(Decoder):
    config_class = GraniteMoeConfig
    key_renames = (
        (r"\.(router|experts)\.", r".block_sparse_moe.\1."),
        (r"\.router\.", ".router.layer."),
        (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
        (r"\.experts\.down_proj$", ".output_linear.weight"),
    )

    def __init__(self, config: Any) -> None:
        refuse_options(config, "sliding_window")
        super().__init__(config, partial(Block, config))
        self.embedding_multiplier = float(config.embedding_multiplier)
        self.logits_scaling = float(config.logits_scaling)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(ids) * self.embedding_multiplier

    def head(self, x: Tensor) -> Tensor:
        return super().head(x) * (1 / self.logits_scaling)
