"""Transformer-XL: a memory of fixed length, scores by distance, and an adaptive softmax.

It gives log-probabilities. docs/layouts.md gives the layout.
"""

from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.records import Count, Size
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.mlp import PlainMlp
from edgellm.models.layers.recurrent import CONTEXT
from edgellm.models.layers.sparse import attend, joined, latest
from edgellm.models.layers.weighted import Derived, Embedding, Linear, parameter
from edgellm.models.own_config import Layers, OwnConfig
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_EPSILON = 1e-5
_ONLY = {"pre_lnorm": False, "same_length": True, "ext_len": 0, "attn_type": 0, "untie_r": True}
_ONLY |= {"tie_weight": True, "tie_word_embeddings": True}
_FOR_TRAINING = """tgt_len adaptive dropout dropatt init init_range proj_init_std init_std tie_projs
    sample_softmax proj_share_all_but_first finetuning_task num_labels output_attentions
    output_hidden_states torchscript pruned_heads task_specific_params"""


class Config(OwnConfig, frozen=True, kw_only=True):
    model_type: ClassVar[str] = "transfo-xl"

    vocab_size: Size
    cutoffs: tuple[Size, ...] = (20000, 40000, 200000)
    d_model: Size = 1024
    d_embed: Size = 1024
    n_head: Size = 16
    d_head: Size = 64
    d_inner: Size = 4096
    div_val: Size = 4
    n_layer: Layers = 18
    mem_len: Size = 1600
    clamp_len: Count = 1000
    layer_norm_epsilon: float = _EPSILON


class DistanceKeys(Derived):
    """[heads, head size, distances]: each distance's sinusoid, projected."""

    def __init__(self, config: Config) -> None:
        count = min(config.mem_len, config.clamp_len + 1) if config.clamp_len else config.mem_len
        sources = {"weight": (config.n_head * config.d_head, config.d_model)}
        super().__init__(dict(sources), config.n_head, config.d_head, count)

    def derive(self, sources: dict[str, Tensor]) -> Tensor:
        width = sources["weight"].shape[1]
        angles = torch.arange(self.value.shape[2])[:, None] / 1e4 ** (
            torch.arange(0, width, 2) / width
        )
        return (sources["weight"] @ torch.cat([angles.sin(), angles.cos()], 1).T).view(
            self.value.shape
        )


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        heads, size, self.window = config.n_head, config.d_head, config.mem_len
        self.qkv_net = Linear(config.d_model, 3 * heads * size)
        self.r_net, self.o_net = DistanceKeys(config), Linear(heads * size, config.d_model)
        self.r_r_bias, self.r_w_bias = parameter(heads, size), parameter(heads, size)
        self.layer_norm = nn.LayerNorm(config.d_model, config.layer_norm_epsilon)
        self.cache, self.scale = KvCache(layer, heads, size, self.window), size**-0.5

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = ops.split(self.qkv_net(x), [self.r_w_bias.numel()] * 3)
        self.cache.store(k, v, step)
        first, count = latest(step.positions, self.window)
        # The cells in use, oldest first. Those that follow stand for the rest of the memory.
        order = torch.arange(self.window, device=x.device)
        in_use = order < count[:, None]
        distances = torch.where(in_use, count[:, None] - 1 - order, order)
        queries = (q.unflatten(1, self.r_r_bias.shape) + self.r_r_bias) * self.scale
        gains = queries.transpose(0, 1).bmm(self.r_net.value).transpose(0, 1)
        distances = distances.clamp(max=gains.shape[2] - 1)[:, None].expand(-1, gains.shape[1], -1)
        gains = gains.gather(2, distances)
        caches = (step.state[self.cache.keys], step.state[self.cache.values], step.slots)
        q, runs = q + self.r_w_bias.flatten(), [(first, count)]
        seen = attend(q, *caches, runs, self.scale, self.window, gains.flatten(1))
        # The memory starts as rows of zeros, which have no key or value, but do take weight.
        blank = gains.masked_fill(in_use[:, None], ops.NO_WEIGHT)
        peak = blank.amax(2, keepdim=True)
        idle = (blank - peak).exp().sum(2).log() + peak[:, :, 0]
        return self.layer_norm(x + self.o_net(joined([seen], idle)))


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.dec_attn = Attention(config, layer)
        self.mlp = PlainMlp(config.d_model, config.d_inner, ops.RELU, bias=True)
        self.mlp_norm = nn.LayerNorm(config.d_model, config.layer_norm_epsilon)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.dec_attn(x, step)
        return self.mlp_norm(x + self.mlp(x))


class Cluster(nn.Module):
    """A range of ids with a table of their own, which also gives their logits."""

    def __init__(self, first: int, end: int, width: int, model_width: int | None) -> None:
        super().__init__()
        self.first, self.count = first, end - first
        self.table, self.bias = Embedding(self.count, width, sensitive=True), parameter(self.count)
        self.widen = parameter(model_width, width) if model_width else None
        self.narrow = parameter(model_width, width) if model_width else None

    def embed(self, ids: Tensor) -> Tensor:
        own = ids - self.first
        inside = own.clamp(0, self.count - 1)
        rows = self.table(inside) * (own == inside)[:, None]
        return rows if self.widen is None else ops.linear(rows, self.widen, None)


class Model(LanguageModel):
    config_class = Config
    key_prefixes = ("transformer.", "")
    table_name = "clusters.0.table.weight"
    unused_keys = r".*\.inv_freq|crit\.out_layers\.\d+\.weight"
    key_renames = (
        (r"\.mlp\.up\.", ".pos_ff.CoreNet.0."),
        (r"\.mlp\.down\.", ".pos_ff.CoreNet.3."),
        (r"\.mlp_norm\.", ".pos_ff.layer_norm."),
        (r"^clusters\.(\d+)\.table\.", r"word_emb.emb_layers.\1."),
        (r"^clusters\.(\d+)\.bias", r"crit.out_layers.\1.bias"),
        (r"^clusters\.(\d+)\.widen", r"word_emb.emb_projs.\1"),
        (r"^clusters\.(\d+)\.narrow", r"crit.out_projs.\1"),
        (r"^crit\.out_projs", "word_emb.emb_projs"),  # a tied one may be saved only once
        (r"^cluster_", "crit.cluster_"),
    )

    @classmethod
    def prepared(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for name, value in _ONLY.items():
            if settings.get(name, value) != value:
                raise unsupported(name, settings[name], value or f"only {value}")
        if settings.get("sample_softmax", 0) > 0:
            raise unsupported("sample_softmax", settings["sample_softmax"])
        own = {k: v for k, v in settings.items() if k not in {*_ONLY, *_FOR_TRAINING.split()}}
        own["clamp_len"] = max(own.get("clamp_len", 1000), 0)
        return {"vocab_size": own.pop("n_token", None)} | own

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.vocab_size, self.context, self.scale = config.vocab_size, CONTEXT, config.d_model**0.5
        ends = (0, *config.cutoffs, config.vocab_size)
        self.sizes = [end - first for first, end in pairwise(ends)]
        if min(self.sizes) < 1:
            raise unsupported("cutoffs", config.cutoffs, "rising ids below the vocabulary's size")
        if config.div_val == 1 and config.d_embed != config.d_model:
            raise unsupported("d_embed", config.d_embed, "d_model's value, when div_val is 1")
        self.clusters = nn.ModuleList(
            Cluster(first, end, config.d_embed // config.div_val**index, config.d_model)
            for index, (first, end) in enumerate(pairwise(ends))
            if config.div_val > 1
        ) or nn.ModuleList([Cluster(0, config.vocab_size, config.d_embed, None)])
        if config.cutoffs:
            self.cluster_weight = parameter(len(config.cutoffs), config.d_embed)
            self.cluster_bias = parameter(len(config.cutoffs))
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        clusters = [cluster for cluster in self.clusters if isinstance(cluster, Cluster)]
        x = torch.stack([cluster.embed(ids) for cluster in clusters]).sum(0) * self.scale
        for layer in self.layers:
            x = layer(x, step)
        x = select(x, wanted)
        inputs = [x if c.narrow is None else x @ c.narrow for c in clusters]
        tails = len(self.sizes) - 1
        entries = [ops.linear(inputs[0], self.cluster_weight, self.cluster_bias)] if tails else []
        scores = [
            ops.linear(h, c.table.weight, c.bias) for h, c in zip(inputs, clusters, strict=True)
        ]
        scores = scores if len(scores) > 1 else ops.split(scores[0], self.sizes)
        head = torch.cat([scores[0], *entries], dim=1).log_softmax(1)
        common, *entered = ops.split(head, [self.sizes[0], *[1] * tails])
        rare = (own + tail.log_softmax(1) for own, tail in zip(entered, scores[1:], strict=True))
        return torch.cat([common, *rare], dim=1)
