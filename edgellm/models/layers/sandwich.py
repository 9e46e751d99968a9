"""The Gemmas' decoder stack: a norm on each side of every sublayer, and RoPE by layer type."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.rope import Angles, Rope
from edgellm.models.layers.weighted import RmsNorm, logits, table_and_head
from edgellm.models.step import Step, select


class SandwichBlock(nn.Module):
    def __init__(
        self, config: Any, norm: type[RmsNorm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__()
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = norm(size, epsilon)
        self.self_attn = attention
        self.post_attention_layernorm = norm(size, epsilon)
        self.pre_feedforward_layernorm = norm(size, epsilon)
        self.mlp = mlp
        self.post_feedforward_layernorm = norm(size, epsilon)

    def forward(self, x: Tensor, step: Step, angles: Angles, keep: Tensor | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles, keep)
        x = select(x, keep) + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.feed_forward(x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.pre_feedforward_layernorm(x))


class SandwichDecoder(LanguageModel):
    """The ends of the stack. A family gives it the blocks, and runs them."""

    key_prefixes = (
        "model.language_model.",
        "language_model.model.",
        "model.",
        "language_model.",
        "",
    )

    def __init__(
        self,
        config: Any,
        norm: type[RmsNorm],
        block: Callable[[int], nn.Module],
        head_sizes: dict[str, int],
    ) -> None:
        super().__init__()
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings
        self.embed_tokens, self.lm_head = table_and_head(
            config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        self.ropes = nn.ModuleDict(
            {
                k: Rope(config.rope_parameters[k], size, self.context)
                for k, size in head_sizes.items()
            }
        )
        self.layers = nn.ModuleList(map(block, range(config.num_hidden_layers)))
        self.norm = norm(config.hidden_size, config.rms_norm_eps)
        self.layer_types: list[str] = config.layer_types
        self.embedding_scale: float = config.hidden_size**0.5
        self.soft_cap: float | None = config.final_logit_softcapping

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens(ids) * self.embedding_scale

    def angles(self, step: Step) -> dict[str, Angles]:
        return {kind: rope(step) for kind, rope in self.ropes.items()}

    def head(self, x: Tensor) -> Tensor:
        y = logits(self.norm(x), self.embed_tokens, self.lm_head)
        return (y / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else y
