"""Laguna: a count of heads for each layer, gated attention, and experts chosen by sigmoid."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import LagunaConfig

from edgellm import ops
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import SelfAttention
from edgellm.models.layers.decoder import Block, kv_cache, layer_window
from edgellm.models.layers.experts import Experts, check_top, shares_of
from edgellm.models.layers.mlp import GatedMlp, activation, kernel_activation
from edgellm.models.layers.rope import Angles, ropes_by_kind
from edgellm.models.layers.weighted import Linear, RmsNorm, logits, parameter, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported


class GatedAttention(SelfAttention):
    def __init__(self, config: Any, layer: int) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads_per_layer[layer]
        super().__init__(
            hidden,
            heads,
            kv_cache(config, layer, layer_window(config, layer)),
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norm=partial(RmsNorm, epsilon=config.rms_norm_eps),
        )
        gates = {True: heads, "per-head": heads, "per-element": heads * config.head_dim}
        if config.gating not in gates:
            raise unsupported("gating", config.gating, "true, per-head or per-element")
        self.g_proj = Linear(hidden, gates[config.gating], sensitive=True)

    def forward(self, x: Tensor, step: Step, angles: Angles | None, keep: Tensor | None) -> Tensor:
        gates = functional.softplus(self.g_proj(select(x, keep)))
        heads = self.attended(x, step, angles, keep).unflatten(1, (gates.shape[1], -1))
        return self.o_proj((heads * gates[:, :, None]).flatten(1))


class SigmoidRouter(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top = check_top(config.num_experts_per_tok, config.num_experts)
        self.weight = parameter(config.num_experts, config.hidden_size)
        self.e_score_correction_bias = parameter(config.num_experts)
        self.cap, self.scale = config.moe_router_logit_softcapping, config.moe_routed_scaling_factor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The bias moves the choice, and not the shares."""
        scores = ops.linear(x, self.weight, None)
        scores = ((scores / self.cap).tanh() * self.cap if self.cap > 0 else scores).sigmoid()
        chosen = (scores + self.e_score_correction_bias).topk(self.top)[1]
        return chosen, shares_of(scores, chosen) * self.scale


class SparseMlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, kind = config.hidden_size, kernel_activation("hidden_act", config.hidden_act)
        self.gate = SigmoidRouter(config)
        self.experts = Experts(config.num_experts, hidden, config.moe_intermediate_size, kind)
        self.shared_experts = GatedMlp(
            hidden, config.shared_expert_intermediate_size, activation(config, "hidden_act")
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *self.gate(x)) + self.shared_experts(x)


def _block(config: Any, layer: int) -> Block:
    mlp = (
        SparseMlp(config)
        if config.mlp_layer_types[layer] == "sparse"
        else GatedMlp(
            config.hidden_size, config.intermediate_size, activation(config, "hidden_act")
        )
    )
    return Block(config, GatedAttention(config, layer), mlp)


class Model(LanguageModel):
    config_class = LagunaConfig
    key_renames = (
        (r"\.shared_experts\.", ".shared_expert."),
        (r"\.gate\.e_score", ".experts.e_score"),
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings
        self.embed_tokens, self.lm_head = table_and_head(
            config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        self.kinds = config.layer_types
        self.layers = nn.ModuleList(_block(config, i) for i in range(config.num_hidden_layers))
        self.ropes = ropes_by_kind(config, self.kinds)
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x, angles = self.embed_tokens(ids), {kind: rope(step) for kind, rope in self.ropes.items()}
        for layer, kind in zip(self.layers, self.kinds, strict=True):
            x = layer(x, step, angles[kind], wanted if layer is self.layers[-1] else None)
        return logits(self.norm(x), self.embed_tokens, self.lm_head)
