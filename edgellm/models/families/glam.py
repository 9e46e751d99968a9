"""GLaM: experts in every other layer, and a relative position bias in each.

Either each token takes two experts, or each expert takes its best tokens of a chunk. No checkpoint
is public, so docs/layouts.md defines one.
"""

from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.chunks import chunk_numbers, chunk_sums
from edgellm.models.layers.experts import PlainExperts, Router
from edgellm.models.layers.mlp import GatedMlp
from edgellm.models.layers.relative_bias import RelativePositionBias
from edgellm.models.layers.weighted import Linear, RmsNorm, table_and_head
from edgellm.models.step import Step


class Config(FamilyConfig, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_heads: Size
    head_dim: Size
    num_experts: Annotated[int, Meta(ge=2)]
    routing: Literal["top-2", "expert-choice"] = "top-2"
    capacity_factor: Annotated[int, Meta(ge=1, le=4096)] = 2
    max_position_embeddings: Size = 1024
    relative_attention_num_buckets: Size = 32
    relative_attention_max_distance: Size = 128
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        width = config.num_heads * config.head_dim
        parts = dict.fromkeys(["q_proj", "k_proj", "v_proj"], width)
        self.qkv_proj = Linear(config.hidden_size, parts)
        self.o_proj = Linear(width, config.hidden_size)
        buckets = (config.relative_attention_num_buckets, config.relative_attention_max_distance)
        self.relative_bias = RelativePositionBias(config.num_heads, *buckets, bidirectional=False)
        self.cache = KvCache(layer, config.num_heads, config.head_dim)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.o_proj(self.cache(self.qkv_proj.split(x), step, bias=self.relative_bias()))


class SparseMlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, count = config.hidden_size, config.num_experts
        self.router = Router(hidden, count, 2)
        self.experts = PlainExperts(count, hidden, config.intermediate_size, ops.GELU)
        self.capacity = config.capacity_factor if config.routing == "expert-choice" else None

    def forward(self, x: Tensor, step: Step) -> Tensor:
        if self.capacity is None:
            return self.experts(x, *self.router(x))
        # Every token lists every expert, and the kernels skip a routing weight of zero.
        scores = ops.linear(x, self.router.weight, None).softmax(1)
        count = scores.shape[1]
        chunks = chunk_numbers(step.slots, step.lengths)
        earlier, tokens = chunk_sums(torch.ones_like(chunks)[:, None], chunks)
        ranks = _ranks(_ranks(-scores) + chunks[:, None] * x.shape[0]) - earlier
        taken = ranks * count < tokens * self.capacity
        expert_ids = torch.arange(count, device=x.device).expand_as(ranks)
        return self.experts(x, expert_ids, scores * taken)


def _ranks(x: Tensor) -> Tensor:
    """In each column, from the least."""
    return x.sort(dim=0)[1].sort(dim=0)[1]


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.attention_norm = RmsNorm(hidden, config.rms_norm_eps)
        self.attention = Attention(config, layer)
        self.mlp_norm = RmsNorm(hidden, config.rms_norm_eps)
        self.mlp = SparseMlp(config) if layer % 2 else GatedMlp(hidden, inner, ops.GELU)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.mlp(self.mlp_norm(x), *[step] * isinstance(self.mlp, SparseMlp))


class Model(LanguageModel):
    config_class = Config

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.context = config.max_position_embeddings
        self.chunk_dependent = config.routing == "expert-choice"
        sizes = (config.vocab_size, config.hidden_size)
        self.embed_tokens, self.lm_head = table_and_head(*sizes, config.tie_word_embeddings)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
