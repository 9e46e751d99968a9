"""DeepSeek V4: mixed residual streams, attention to compressed entries, and routing by hash.

The modules take the published checkpoint's names, which are not those of transformers.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DeepseekV4Config as Config

from edgellm import ops
from edgellm.models.config import required
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.decoder import partial_ropes
from edgellm.models.layers.experts import Experts, checked_top_k, normalized_scores
from edgellm.models.layers.mlp import Activation, activation
from edgellm.models.layers.rope import Angles, Rope, rotate_interleaved
from edgellm.models.layers.sparse import Attended, CacheTensor, attend, merge_attention, sliding
from edgellm.models.layers.weighted import Linear, RmsNorm, RowsOf, parameter, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported

_SLIDING, _INDEXED = "sliding_attention", "compressed_sparse_attention"


def _sqrt_softplus(x: Tensor) -> Tensor:
    """By a series where it is small: ONNX Runtime loses those digits, and routing needs them."""
    small = x.clamp(max=-4).exp()
    series = small * (1 - small * (1 / 2 - small / 3))
    return torch.where(x < -4, series, functional.softplus(x)).sqrt()


_SCORES: dict[str, Activation] = {"sqrtsoftplus": _sqrt_softplus, "sigmoid": torch.sigmoid}


def _groups_before(positions: Tensor, rate: int) -> Tensor:
    return positions.div(rate, rounding_mode="trunc")


class Compressor(nn.Module):
    """Keeps one entry for each `rate` tokens: in each channel, a softmax pool of their values.

    With `overlap`, the first half of a token's channels goes to the next group's entry.
    """

    def __init__(self, config: Config, name: str, size: int, rate: int, *, overlap: bool) -> None:
        super().__init__()
        self.rate, self.overlap = rate, overlap
        width = size * (1 + overlap)
        self.pair = Linear(config.hidden_size, {"wkv": width, "wgate": width}, sensitive=True)
        self.ape = parameter(rate, width)
        self.norm = RmsNorm(size, config.rms_norm_eps)
        # A pool is attention with a head for each channel, whose keys are the gates.
        window = rate * (1 + overlap)
        self.values = CacheTensor(f"{name}.values", width, 1, window=window, exact=True)
        self.gates = CacheTensor(f"{name}.gates", width, 1, window=window, exact=True)
        self.entries = CacheTensor(name, 1, size, stride=rate)

    def forward(self, x: Tensor, step: Step, rope: Rope) -> Tensor:
        """Gives the cache of entries."""
        rate = self.rate
        values, gates = self.pair.split(x)
        group = _groups_before(step.positions, rate)
        first, count = group * rate, (_groups_before(step.positions + 1, rate) - group) * rate
        gates = gates + self.ape.index_select(0, step.positions - first)
        runs = [((first - rate).clamp(min=0), count * group.clamp(max=1))] * self.overlap
        runs.append((first, count))
        starts, lengths = (torch.stack(part, 1)[:, :, None] for part in zip(*runs, strict=True))
        cache = (self.gates(gates, step), self.values(values, step), step.slots)
        pools = ops.sparse_attention(torch.ones_like(gates), *cache, starts, lengths, None, 1.0, 1)
        halves = (ops.split(part, [self.entries.size] * (1 + self.overlap)) for part in pools)
        entry = self.norm(merge_attention([Attended(*half) for half in zip(*halves, strict=True)]))
        angles = rope(replace(step, positions=first))
        return self.entries(rotate_interleaved(entry, angles, self.entries.size), step)


class Indexer(nn.Module):
    def __init__(self, config: Config, layer: int, rate: int) -> None:
        super().__init__()
        heads, self.size = config.index_n_heads, config.index_head_dim
        self.top_k = config.index_topk
        self.compressor = Compressor(config, f"index.{layer}", self.size, rate, overlap=True)
        self.wq_b = Linear(config.q_lora_rank, heads * self.size)
        self.weights_proj = Linear(config.hidden_size, heads, sensitive=True)

    def forward(
        self, x: Tensor, q_latent: Tensor, step: Step, rope: Rope, angles: Angles
    ) -> Tensor:
        """The entries that each token reads. A scale would not change the choice."""
        keys = self.compressor(x, step, rope)
        q = rotate_interleaved(self.wq_b(q_latent), angles, self.size)
        complete = _groups_before(step.positions + 1, self.compressor.rate)
        return ops.top_cells(q, self.weights_proj(x), keys, step.slots, complete, self.top_k)


class Attention(nn.Module):
    """One vector is both key and value, for every head."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        epsilon = config.rms_norm_eps
        self.size = config.head_dim
        self.window = config.sliding_window
        self.wq_a = Linear(hidden, config.q_lora_rank)
        self.q_norm = RmsNorm(config.q_lora_rank, epsilon)
        self.wq_b = Linear(config.q_lora_rank, heads * self.size)
        self.head_norm = RmsNorm(self.size, epsilon, learned=False)
        self.wkv = Linear(hidden, self.size)
        self.kv_norm = RmsNorm(self.size, epsilon)
        self.recent = CacheTensor(f"recent.{layer}", 1, self.size, window=self.window)
        self.attn_sink = parameter(heads)
        groups, rank = config.o_groups, config.o_lora_rank
        self.wo_a = nn.ModuleList(
            RowsOf("", groups * rank, heads * self.size // groups, [(group * rank, rank)])
            for group in range(groups)
        )
        self.wo_b = Linear(groups * rank, hidden)
        self.compressor = self.indexer = None
        if (kind := required(config.layer_types)[layer]) != _SLIDING:
            rate = required(config.compress_rates)[kind]
            name = f"entries.{layer}"
            self.compressor = Compressor(config, name, self.size, rate, overlap=kind == _INDEXED)
            self.indexer = Indexer(config, layer, rate) if kind == _INDEXED else None

    def forward(self, x: Tensor, step: Step, rope: Rope, angles: Angles) -> Tensor:
        scale = self.size**-0.5
        q_latent = self.q_norm(self.wq_a(x))
        q = rotate_interleaved(self.head_norm(self.wq_b(q_latent)), angles, self.size)
        recent = self.recent(rotate_interleaved(self.kv_norm(self.wkv(x)), angles, self.size), step)
        window = [sliding(step.positions, self.window)]
        parts = [attend(q, (recent, recent, step.slots), window, scale, self.window)]
        if self.compressor:
            entries = self.compressor(x, step, rope)
            lengths = _groups_before(step.positions + 1, self.compressor.rate)[:, None, None]
            starts, reach = torch.zeros_like(lengths), 0
            if self.indexer:
                best = self.indexer(x, q_latent, step, rope, angles)[:, None]
                reach = self.indexer.top_k
                starts, lengths = best.clamp(min=0), (best + 1).clamp(max=1)
            runs = (step.slots, starts, lengths, None, scale, reach)
            parts.append(Attended(*ops.sparse_attention(q, entries, entries, *runs)))
        y = merge_attention(parts, self.attn_sink)
        y = rotate_interleaved(y, Angles(angles.cos, -angles.sin), self.size)
        groups = ops.split(y, [y.shape[1] // len(self.wo_a)] * len(self.wo_a))
        return self.wo_b(torch.cat([wo(g) for wo, g in zip(self.wo_a, groups, strict=True)], 1))


class Router(nn.Module):
    """In a hash layer, the token's id picks its experts. The scores weight them either way."""

    tid2eid: Tensor
    bias: Tensor

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        count = config.n_routed_experts
        self.hashed = required(config.mlp_layer_types)[layer] == "hash_moe"
        self.top_k = checked_top_k(config.num_experts_per_tok, count)
        self.scale = config.routed_scaling_factor
        self.weight = parameter(count, config.hidden_size)
        self.score = _SCORES[config.scoring_func]
        if self.hashed:
            self.register_buffer("tid2eid", torch.empty(config.vocab_size, self.top_k))
        else:
            self.register_buffer("bias", torch.empty(count))

    def forward(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.score(ops.linear(x, self.weight, None))
        if self.hashed:
            expert_ids = self.tid2eid.index_select(0, ids).long()
        else:
            expert_ids = (scores + self.bias).topk(self.top_k)[1]
        return expert_ids, normalized_scores(scores, expert_ids) * self.scale


class SparseMlp(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.limit = config.swiglu_limit
        self.kind = activation(config, "hidden_act")
        self.gate = Router(config, layer)
        self.experts = Experts(config.n_routed_experts, hidden, inner, self.kind, limit=self.limit)
        self.shared_up = Linear(hidden, {"shared_experts.w1": inner, "shared_experts.w3": inner})
        self.shared_down = Linear(inner, {"shared_experts.w2": hidden})

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        gate, up = self.shared_up.split(x)
        gate = ops.activation(gate.clamp(max=self.limit), self.kind)
        shared = gate * up.clamp(-self.limit, self.limit)
        return self.experts(x, *self.gate(x, ids)) + self.shared_down(shared)


class StreamReader(nn.Module):
    """How much of each residual stream a token reads. `more` further outputs follow that."""

    def __init__(self, config: Config, more: int = 0) -> None:
        super().__init__()
        self.streams, self.epsilon = config.hc_mult, config.hc_eps
        width = self.streams * config.hidden_size
        self.norm = RmsNorm(width, config.rms_norm_eps, learned=False)
        self.fn, self.base = parameter(self.streams + more, width), parameter(self.streams + more)
        self.scale = parameter(3 if more else 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What was read, and all outputs before their scale and base."""
        outputs = ops.linear(self.norm(x), self.fn, None)
        reads = slice(self.streams)
        weights = (outputs[:, reads] * self.scale[0] + self.base[reads]).sigmoid() + self.epsilon
        return (x.unflatten(1, (self.streams, -1)) * weights[:, :, None]).sum(1), outputs


class HyperConnection(StreamReader):
    """mHC: a sublayer also writes to each stream by a weight, and the streams mix."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, (1 + config.hc_mult) * config.hc_mult)
        self.iterations = config.hc_sinkhorn_iters

    def write(self, x: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
        count = self.streams
        writes, mixes = slice(count, 2 * count), slice(2 * count, None)
        weights = 2 * (outputs[:, writes] * self.scale[1] + self.base[writes]).sigmoid()
        mixing = (outputs[:, mixes] * self.scale[2] + self.base[mixes]).unflatten(1, (count, count))
        mixing = ops.sinkhorn(mixing, self.iterations, self.epsilon)
        mixed = mixing.mT.bmm(x.unflatten(1, (count, -1)))
        return (mixed + weights[:, :, None] * y[:, None]).flatten(1)


class Block(nn.Module):
    """It takes the streams side by side."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.hc_attn, self.hc_ffn = HyperConnection(config), HyperConnection(config)
        self.attn_norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = Attention(config, layer)
        self.ffn = SparseMlp(config, layer)

    def forward(self, x: Tensor, step: Step, rope: Rope, angles: Angles, ids: Tensor) -> Tensor:
        read, outputs = self.hc_attn(x)
        x = self.hc_attn.write(x, self.attn(self.attn_norm(read), step, rope, angles), outputs)
        read, outputs = self.hc_ffn(x)
        return self.hc_ffn.write(x, self.ffn(self.ffn_norm(read), ids), outputs)


class Model(LanguageModel):
    config_class = Config
    refused_options = ("attention_bias", "mlp_bias")
    table_name, head_name = "embed.weight", "head.weight"
    unused_keys = r"(.*\.)?mtp\..*"
    integer_keys = r".*\.tid2eid"
    reads_fp8 = True
    key_renames = (
        (r"(hc_attn|hc_ffn|hc_head)\.", r"\1_"),
        (r"\.gate_proj\.", ".w1."),
        (r"\.up_proj\.", ".w3."),
        (r"\.down_proj\.", ".w2."),
        # As transformers saves them.
        (r"^hc_head_", "hc_head.hc_"),
        (r"^embed\.", "embed_tokens."),
        (r"\.attn\.kv_norm\.", ".attn.norm."),
    )

    def __init__(self, config: Config) -> None:
        super().__init__()
        fixed = {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True}
        for name, value in fixed.items():
            if getattr(config, name) != value:
                raise unsupported(name, getattr(config, name), value)
        if config.scoring_func not in _SCORES:
            raise unsupported("scoring_func", config.scoring_func, ", ".join(_SCORES))
        self.context = config.max_position_embeddings
        tied = config.tie_word_embeddings
        self.embed, self.head = table_and_head(config.vocab_size, config.hidden_size, tied)
        kinds = ["main" if t == _SLIDING else "compress" for t in required(config.layer_types)]
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.ropes = partial_ropes(config, kinds)
        self.hc_head = StreamReader(config)
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = torch.cat([self.input_embeddings(ids, step)] * self.hc_head.streams, dim=1)
        by_layer = zip(self.layers, self.ropes.layer_types, self.ropes(step), strict=True)
        for layer, kind, angles in by_layer:
            x = layer(x, step, self.ropes[kind], angles, ids)
        return self.lm_logits(self.norm(self.hc_head(select(x, logit_indices))[0]))
