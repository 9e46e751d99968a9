"""GLaM: experts in every other layer, and a bias by distance in each.

Either each token takes two experts, or each expert takes its best tokens of a feed. No checkpoint
is public, so docs/layouts.md defines one.
"""

from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.distances import DistanceBias
from edgellm.models.layers.experts import PlainExperts, Router
from edgellm.models.layers.feeds import feed_numbers, feed_sums
from edgellm.models.layers.mlp import GatedMlp
from edgellm.models.layers.weighted import Linear, RmsNorm, logits, table_and_head
from edgellm.models.own_config import Layers, OwnConfig
from edgellm.models.step import Step, select


class Config(OwnConfig, frozen=True, kw_only=True):
    model_type: ClassVar[str] = "glam"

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
        width, parts = config.num_heads * config.head_dim, ["q_proj", "k_proj", "v_proj"]
        self.qkv_proj = Linear(config.hidden_size, dict.fromkeys(parts, width))
        self.o_proj = Linear(width, config.hidden_size)
        self.relative_bias = DistanceBias(config, both_ways=False)
        self.cache, self.scale = (
            KvCache(layer, config.num_heads, config.head_dim),
            config.head_dim**-0.5,
        )

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = ops.split(self.qkv_proj(x), self.qkv_proj.parts.values())
        self.cache.store(k, v, step)
        return self.o_proj(self.cache.attend(q, step, self.scale, relative=self.relative_bias()))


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
        # Every token lists every expert, and the kernels pass over a share of zero.
        scores = ops.linear(x, self.router.weight, None).softmax(1)
        count, feeds = scores.shape[1], feed_numbers(step.slots, step.lengths)
        earlier, tokens = feed_sums(torch.ones_like(feeds)[:, None], feeds)
        ranks = _ranks(_ranks(-scores) + feeds[:, None] * x.shape[0]) - earlier
        taken = ranks * count < tokens * self.capacity
        everyone = torch.arange(count, device=x.device).expand_as(ranks)
        return self.experts(x, everyone, scores * taken)


def _ranks(x: Tensor) -> Tensor:
    """In each column, from the least."""
    return x.sort(dim=0)[1].sort(dim=0)[1]


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        hidden, self.sparse = config.hidden_size, layer % 2 == 1
        self.attention_norm = RmsNorm(hidden, config.rms_norm_eps)
        self.attention, self.mlp_norm = (
            Attention(config, layer),
            RmsNorm(hidden, config.rms_norm_eps),
        )
        inner = config.intermediate_size
        self.mlp = SparseMlp(config) if self.sparse else GatedMlp(hidden, inner, functional.gelu)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step)
        return x + self.mlp(self.mlp_norm(x), *[step] * self.sparse)


class Model(LanguageModel):
    config_class = Config

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings
        self.whole_feeds = config.routing == "expert-choice"
        self.embed_tokens, self.lm_head = table_and_head(
            config.vocab_size, config.hidden_size, config.tie_word_embeddings
        )
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, step)
        return logits(self.norm(select(x, wanted)), self.embed_tokens, self.lm_head)
