"""GraniteMoE: Mixtral's shape, with multipliers on embeddings, scores, branches and logits."""

from torch import Tensor, nn
from transformers import GraniteMoeConfig

from edgellm.models.config import required
from edgellm.models.layers.decoder import Decoder, kv_cache, self_attention
from edgellm.models.layers.experts import Experts, Router
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import RmsNorm
from edgellm.models.step import Indices, Step, select


class Block(nn.Module):
    def __init__(self, config: GraniteMoeConfig, layer: int) -> None:
        super().__init__()
        hidden, count = config.hidden_size, required(config.num_local_experts)
        self.input_layernorm = RmsNorm(hidden, config.rms_norm_eps)
        cache = kv_cache(config, layer)
        cache.scale = float(required(config.attention_multiplier))
        self.self_attn = self_attention(config, cache, config.attention_bias)
        self.post_attention_layernorm = RmsNorm(hidden, config.rms_norm_eps)
        self.router = Router(hidden, count, required(config.num_experts_per_tok))
        kind = activation(config, "hidden_act")
        self.experts = Experts(count, hidden, config.intermediate_size, kind)
        self.multiplier = float(required(config.residual_multiplier))

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: Indices) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles, logit_indices)
        x = select(x, logit_indices) + attended * self.multiplier
        normed = self.post_attention_layernorm(x)
        expert_ids, routing_weights = self.router(normed)
        return x + self.experts(normed, expert_ids, routing_weights * self.multiplier)


class Model(Decoder):
    config_class = GraniteMoeConfig
    block = Block
    refused_options = ("sliding_window",)
    key_renames = (
        (r"\.(router|experts)\.", r".block_sparse_moe.\1."),
        (r"\.router\.", ".router.layer."),
        (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
        (r"\.experts\.down_proj$", ".output_linear.weight"),
    )

    def __init__(self, config: GraniteMoeConfig) -> None:
        super().__init__(config)
        self.embedding_multiplier = float(required(config.embedding_multiplier))
        self.logits_scaling = float(required(config.logits_scaling))

    def input_embeddings(self, ids: Tensor, step: Step) -> Tensor:
        return super().input_embeddings(ids, step) * self.embedding_multiplier

    def head(self, x: Tensor) -> Tensor:
        return super().head(x) * (1 / self.logits_scaling)
