"""The Gemmas' decoder stack: a norm on each side of every sublayer, and RoPE by layer type."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import Gemma3TextConfig, Gemma4TextConfig

from edgellm.models.config import required
from edgellm.models.layers.decoder import Decoder
from edgellm.models.layers.rope import Angles, Rope, Ropes
from edgellm.models.layers.weighted import RmsNorm
from edgellm.models.step import Indices, Step, select

GemmaConfig = Gemma3TextConfig | Gemma4TextConfig
_MULTIMODAL = ("model.language_model.", "language_model.model.")  # prefixes of the text model


class SandwichBlock(nn.Module):
    def __init__(
        self, config: GemmaConfig, norm: type[RmsNorm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__()
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = norm(size, epsilon)
        self.self_attn = attention
        self.post_attention_layernorm = norm(size, epsilon)
        self.pre_feedforward_layernorm = norm(size, epsilon)
        self.mlp = mlp
        self.post_feedforward_layernorm = norm(size, epsilon)

    def forward(self, x: Tensor, step: Step, angles: Angles, logit_indices: Indices) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), step, angles, logit_indices)
        x = select(x, logit_indices) + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.feed_forward(x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.pre_feedforward_layernorm(x))


class SandwichDecoder(Decoder):
    key_prefixes = (*_MULTIMODAL, "model.", "language_model.", "")

    def __init__(self, config: GemmaConfig, head_size: Callable[[str], int]) -> None:
        def rope(kind: str) -> Rope:
            options = required(config.rope_parameters)[kind]
            return Rope(options, head_size(kind), config.max_position_embeddings)

        super().__init__(config, Ropes(required(config.layer_types), rope))
        self.embedding_scale: float = config.hidden_size**0.5
        self.soft_cap = config.final_logit_softcapping

    def lookup(self, ids: Tensor) -> Tensor:
        return self.embed_tokens(ids) * self.embedding_scale

    def head(self, x: Tensor) -> Tensor:
        y = super().head(x)
        return (y / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else y
