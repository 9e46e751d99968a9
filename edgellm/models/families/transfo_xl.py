"""Transformer-XL: a memory of fixed length, scores by distance, and an adaptive softmax.

It gives log-probabilities. docs/layouts.md gives the layout.
"""

from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.records import Count, Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.mlp import PlainMlp
from edgellm.models.layers.recurrent import CONTEXT
from edgellm.models.layers.sparse import attend, merge_attention, sliding
from edgellm.models.layers.weighted import Derived, Embedding, Linear, parameter
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_EPSILON = 1e-5
_ONLY = {"pre_lnorm": False, "same_length": True, "ext_len": 0, "attn_type": 0, "untie_r": True}
_ONLY |= {"tie_weight": True, "tie_word_embeddings": True}
_FOR_TRAINING = """tgt_len adaptive dropout dropatt init init_range proj_init_std init_std tie_projs
    sample_softmax proj_share_all_but_first finetuning_task num_labels output_attentions
    output_hidden_states torchscript pruned_heads task_specific_params"""


class Config(FamilyConfig, frozen=True, kw_only=True):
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
        periods = 1e4 ** (torch.arange(0, width, 2) / width)
        angles = torch.arange(self.value.shape[2])[:, None] / periods
        sinusoids = torch.cat([angles.sin(), angles.cos()], 1)
        return (sources["weight"] @ sinusoids.T).view(self.value.shape)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        heads, size, self.window = config.n_head, config.d_head, config.mem_len
        self.qkv_net = Linear(config.d_model, 3 * heads * size)
        self.r_net = DistanceKeys(config)
        self.o_net = Linear(heads * size, config.d_model)
        self.r_r_bias, self.r_w_bias = parameter(heads, size), parameter(heads, size)
        self.layer_norm = nn.LayerNorm(config.d_model, config.layer_norm_epsilon)
        self.cache = KvCache(layer, heads, size, self.window)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = ops.split(self.qkv_net(x), [self.r_w_bias.numel()] * 3)
        self.cache.store(k, v, step)
        first, count = sliding(step.positions, self.window)
        # The cache entries in use come first, oldest first, and then the rest of the memory.
        order = torch.arange(self.window, device=x.device)
        in_use = order < count[:, None]
        distances = torch.where(in_use, count[:, None] - 1 - order, order)
        queries = (q.unflatten(1, self.r_r_bias.shape) + self.r_r_bias) * self.cache.scale
        bias = queries.transpose(0, 1).bmm(self.r_net.value).transpose(0, 1)
        distances = distances.clamp(max=bias.shape[2] - 1)[:, None].expand(-1, bias.shape[1], -1)
        bias = bias.gather(2, distances)
        q = q + self.r_w_bias.flatten()
        cache = self.cache.tensors(step)
        seen = attend(q, cache, [(first, count)], self.cache.scale, self.window, bias.flatten(1))
        # The memory starts as rows of zeros, which have no key or value, but do take weight.
        blank = bias.masked_fill(in_use[:, None], ops.NO_WEIGHT)
        peak = blank.amax(2, keepdim=True)
        sink = (blank - peak).exp().sum(2).log() + peak[:, :, 0]
        return self.layer_norm(x + self.o_net(merge_attention([seen], sink)))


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
    """A range of ids with a separate table, which also gives their logits."""

    def __init__(self, first: int, end: int, width: int, model_width: int | None) -> None:
        super().__init__()
        self.first, self.count = first, end - first
        self.table, self.bias = Embedding(self.count, width, sensitive=True), parameter(self.count)
        self.widen = parameter(model_width, width) if model_width else None
        self.narrow = parameter(model_width, width) if model_width else None

    def forward(self, ids: Tensor) -> Tensor:
        offsets = ids - self.first
        inside = offsets.clamp(0, self.count - 1)
        rows = self.table(inside) * (offsets == inside)[:, None]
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
        kept = {k: v for k, v in settings.items() if k not in {*_ONLY, *_FOR_TRAINING.split()}}
        kept["clamp_len"] = max(kept.get("clamp_len", 1000), 0)
        return {"vocab_size": kept.pop("n_token", None)} | kept

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.context = CONTEXT
        self.scale = config.d_model**0.5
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

    @property
    def vocab_size(self) -> int:
        return sum(self.sizes)

    def lookup(self, ids: Tensor) -> Tensor:
        return torch.stack([cluster(ids) for cluster in self.clusters]).sum(0) * self.scale

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        clusters = [cluster for cluster in self.clusters if isinstance(cluster, Cluster)]
        x = run_layers(self.layers, self.input_embeddings(ids, step), step)
        x = select(x, logit_indices)
        inputs = [x if c.narrow is None else x @ c.narrow for c in clusters]
        tails = len(self.sizes) - 1
        entries = [ops.linear(inputs[0], self.cluster_weight, self.cluster_bias)] if tails else []
        scores = [
            ops.linear(h, c.table.weight, c.bias) for h, c in zip(inputs, clusters, strict=True)
        ]
        scores = scores if len(scores) > 1 else ops.split(scores[0], self.sizes)
        head = torch.cat([scores[0], *entries], dim=1).log_softmax(1)
        common, *priors = ops.split(head, [self.sizes[0], *[1] * tails])
        rare = (prior + x.log_softmax(1) for prior, x in zip(priors, scores[1:], strict=True))
        return torch.cat([common, *rare], dim=1)
