"""Laguna: a count of heads for each layer, gated attention, and experts chosen by sigmoid."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional
from transformers import LagunaConfig

from edgellm import ops
from edgellm.models.config import required
from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, Decoder, gated_mlp, layer_cache, partial_ropes
from edgellm.models.layers.experts import Experts, checked_top_k, normalized_scores
from edgellm.models.layers.mlp import activation
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import Linear, RmsNorm, parameter
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import unsupported


class GatedAttention(SelfAttention):
    def __init__(self, config: LagunaConfig, layer: int) -> None:
        hidden = config.hidden_size
        heads = required(config.num_attention_heads_per_layer)[layer]
        cache = layer_cache(config, layer)
        bias = config.attention_bias
        norm = partial(RmsNorm, epsilon=config.rms_norm_eps)
        super().__init__(hidden, heads, cache, qkv_bias=bias, output_bias=bias, head_norm=norm)
        gates = {True: heads, "per-head": heads, "per-element": heads * config.head_dim}
        if config.gating not in gates:
            raise unsupported("gating", config.gating, "true, per-head or per-element")
        self.g_proj = Linear(hidden, gates[config.gating], sensitive=True)

    def forward(
        self, x: Tensor, step: Step, angles: Angles | None, logit_indices: Indices
    ) -> Tensor:
        gates = functional.softplus(self.g_proj(select(x, logit_indices)))
        heads = self.heads(x, step, angles, logit_indices).unflatten(1, (gates.shape[1], -1))
        return self.o_proj((heads * gates[:, :, None]).flatten(1))


class SigmoidRouter(nn.Module):
    def __init__(self, config: LagunaConfig) -> None:
        super().__init__()
        self.top_k = checked_top_k(config.num_experts_per_tok, config.num_experts)
        self.weight = parameter(config.num_experts, config.hidden_size)
        self.e_score_correction_bias = parameter(config.num_experts)
        self.cap = config.moe_router_logit_softcapping
        self.scale = config.moe_routed_scaling_factor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The bias affects which experts are picked, and not their routing weights."""
        scores = ops.linear(x, self.weight, None)
        scores = ((scores / self.cap).tanh() * self.cap if self.cap > 0 else scores).sigmoid()
        expert_ids = (scores + self.e_score_correction_bias).topk(self.top_k)[1]
        return expert_ids, normalized_scores(scores, expert_ids) * self.scale


class SparseMlp(nn.Module):
    def __init__(self, config: LagunaConfig) -> None:
        super().__init__()
        kind = activation(config, "hidden_act")
        inner = config.moe_intermediate_size
        self.gate = SigmoidRouter(config)
        self.experts = Experts(config.num_experts, config.hidden_size, inner, kind)
        self.shared_experts = gated_mlp(config, config.shared_expert_intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *self.gate(x)) + self.shared_experts(x)


class Model(Decoder):
    config_class = LagunaConfig
    key_renames = (
        (r"\.shared_experts\.", ".shared_expert."),
        (r"\.gate\.e_score", ".experts.e_score"),
    )

    def __init__(self, config: LagunaConfig) -> None:
        super().__init__(config, partial_ropes(config))

    def block(self, config: LagunaConfig, layer: int) -> Block:
        sparse = required(config.mlp_layer_types)[layer] == "sparse"
        mlp = SparseMlp(config) if sparse else gated_mlp(config, config.intermediate_size)
        return Block(config, GatedAttention(config, layer), mlp)
