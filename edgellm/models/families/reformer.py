"""Reformer's language model: reversible layers, with attention within chunks of the sequence.

A local layer's chunks follow the positions, and an LSH layer's follow a hash of the keys. Later
tokens of the same step move those chunks, so results depend on how the input is split up.
"""

import math

import torch
from torch import Tensor, nn
from transformers import ReformerConfig

from edgellm import ops
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.mlp import PlainMlp, activation
from edgellm.models.layers.sparse import Attended, CacheTensor, attend, merge_attention
from edgellm.models.layers.weighted import Embedding, Linear, RmsNorm, parameter, register_computed
from edgellm.models.step import Step, select
from edgellm.models.unsupported import refuse_options, unsupported

_SELF_SCORE = -1e5  # a token attends to itself only if there is nothing else


class LocalAttention(nn.Module):
    def __init__(self, config: ReformerConfig, layer: int) -> None:
        super().__init__()
        heads, size = config.num_attention_heads, config.attention_head_size
        self.chunk, self.before = config.local_attn_chunk_length, config.local_num_chunks_before
        parts = dict.fromkeys(["query", "key", "value"], heads * size)
        self.qkv = Linear(config.hidden_size, parts)
        self.reach = (self.before + 1) * self.chunk
        self.cache = KvCache(layer, heads, size, self.reach)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = self.qkv.split(x)
        self.cache.store(k, v, step)
        chunk = step.positions.div(self.chunk, rounding_mode="trunc")
        first = (chunk - self.before).clamp(min=0) * self.chunk
        runs = [(first, step.positions + 1 - first)]
        return attend(q, self.cache.tensors(step), runs, self.cache.scale, self.reach).y


class HashedAttention(nn.Module):
    rotations: Tensor

    def __init__(self, config: ReformerConfig, layer: int) -> None:
        super().__init__()
        heads, size = config.num_attention_heads, config.attention_head_size
        rounds = config.num_hashes
        counts = config.num_buckets
        self.factors = [counts] if isinstance(counts, int) else counts or []
        if not self.factors or any(factor < 2 or factor % 2 for factor in self.factors):
            raise unsupported("num_buckets", counts, "the even counts that it was trained with")
        self.qv = Linear(config.hidden_size, dict.fromkeys(["query_key", "value"], heads * size))
        self.unit = RmsNorm(size, 1e-6, learned=False)
        self.cache = KvCache(layer, heads, size)
        self.buckets = CacheTensor(f"buckets.{layer}", 1, heads * rounds, exact=True)
        shape = (heads, size, rounds, sum(self.factors) // 2)
        random = torch.Generator("cpu").manual_seed(config.hash_seed or 0)
        register_computed(self, rotations=torch.randn(shape, generator=random, device="cpu"))
        chunks = [getattr(config, f"{kind}_attn_chunk_length") for kind in config.attn_layers]
        lsh = (config.lsh_attn_chunk_length, config.lsh_num_chunks_before)
        self.chunking = (rounds, *lsh, math.lcm(*chunks), min(chunks))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, v = self.qv.split(x)
        self.cache.store(self.unit(q), v, step)
        buckets = self.buckets(self._hashed(q), step)
        mates = ops.bucket_mates(buckets, step.slots, step.positions, step.lengths, *self.chunking)
        earlier = (mates < step.positions[:, None, None]).long()
        runs = (mates, earlier, None, self.cache.scale, mates.shape[2])
        others = Attended(*ops.sparse_attention(q, *self.cache.tensors(step), *runs))
        itself = Attended(v, torch.full_like(others.log_sum_exp, _SELF_SCORE))
        return merge_attention([others, itself])

    def _hashed(self, q: Tensor) -> Tensor:
        """[tokens, heads * rounds]. Each factor is a digit: the axis that `q` lies nearest to."""
        heads, size, rounds, _ = self.rotations.shape
        rotated = q.unflatten(1, (heads, size)).transpose(0, 1).bmm(self.rotations.flatten(2))
        rotated = rotated.transpose(0, 1).unflatten(2, (rounds, -1)).flatten(1, 2)
        digits, start = [], 0
        for index, factor in enumerate(self.factors):
            axes = rotated[:, :, start : start + factor // 2]
            start += factor // 2
            digits.append(torch.cat([axes, -axes], 2).argmax(2) * math.prod(self.factors[:index]))
        return torch.stack(digits).sum(0).float()


class Block(nn.Module):
    """It takes the two reversible streams side by side."""

    def __init__(self, config: ReformerConfig, layer: int) -> None:
        super().__init__()
        hidden, kind = config.hidden_size, config.attn_layers[layer]
        kinds = {"local": LocalAttention, "lsh": HashedAttention}
        if kind not in kinds:
            raise unsupported("attn_layers", kind, "local and lsh")
        refuse_options(config, f"{kind}_num_chunks_after")
        if (before := getattr(config, f"{kind}_num_chunks_before")) not in {0, 1}:
            raise unsupported(f"{kind}_num_chunks_before", before, "0 and 1")
        self.attention_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        self.self_attention = kinds[kind](config, layer)
        self.out = Linear(config.num_attention_heads * config.attention_head_size, hidden)
        self.mlp_norm = nn.LayerNorm(hidden, config.layer_norm_eps)
        inner = config.feed_forward_size
        self.mlp = PlainMlp(hidden, inner, activation(config, "hidden_act"), bias=True)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        attended, hidden = ops.split(x, [x.shape[1] // 2] * 2)
        attended = attended + self.out(self.self_attention(self.attention_norm(hidden), step))
        return torch.cat([attended, hidden + self.mlp(self.mlp_norm(attended))], dim=1)


class AxialPositions(nn.Module):
    """A position is a row and a column of a grid, and each has an embedding."""

    def __init__(self, config: ReformerConfig) -> None:
        super().__init__()
        rows, self.columns = config.axial_pos_shape
        widths = config.axial_pos_embds_dim
        tables = [parameter(rows, 1, widths[0]), parameter(1, self.columns, widths[1])]
        self.weights = nn.ParameterList(tables)

    def forward(self, positions: Tensor) -> Tensor:
        row = positions.div(self.columns, rounding_mode="trunc")
        pairs = zip(self.weights, (row, positions - row * self.columns), strict=True)
        return torch.cat([table.flatten(0, 1).index_select(0, at) for table, at in pairs], dim=1)


class Model(LanguageModel):
    config_class = ReformerConfig
    refused_options = ("tie_word_embeddings",)
    key_prefixes = ("reformer.", "")
    table_name, head_name = "words.weight", "head.weight"
    chunk_dependent = True
    unused_keys = r"lm_head\.bias|.*mask_value_float\d+"
    key_renames = (
        (r"^words\.", "embeddings.word_embeddings."),
        (r"^positions\.weights", "embeddings.position_embeddings.weights"),
        (r"^positions\.", "embeddings.position_embeddings.embedding."),
        (r"\.self_attention\.", ".attention.self_attention."),
        (r"\.attention_norm\.", ".attention.layer_norm."),
        (r"\.out\.", ".attention.output.dense."),
        (r"\.mlp_norm\.", ".feed_forward.layer_norm."),
        (r"\.mlp\.up\.", ".feed_forward.dense.dense."),
        (r"\.mlp\.down\.", ".feed_forward.output.dense."),
        (r"^(layers|layer_norm)\.", r"encoder.\1."),
        (r"^head\.", "lm_head.decoder."),
        (r"^lm_head\.decoder\.bias", "lm_head.bias"),
    )

    def __init__(self, config: ReformerConfig) -> None:
        super().__init__()
        if not config.is_decoder:
            raise unsupported("is_decoder", False, "Reformer's causal language model")
        hidden = config.hidden_size
        self.context = config.max_position_embeddings
        self.words = Embedding(config.vocab_size, hidden, sensitive=True)
        if config.axial_pos_embds:
            self.positions: nn.Module = AxialPositions(config)
            self.context = min(self.context, math.prod(config.axial_pos_shape))
        else:
            self.positions = Embedding(self.context, hidden, sensitive=True)
        self.layers = nn.ModuleList(Block(config, i) for i in range(len(config.attn_layers)))
        self.layer_norm = nn.LayerNorm(2 * hidden, config.layer_norm_eps)
        self.head = Linear(2 * hidden, self.vocab_size, bias=True, sensitive=True)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step) + self.positions(step.positions)
        x = run_layers(self.layers, torch.cat([x, x], dim=1), step)
        return self.lm_logits(self.layer_norm(select(x, logit_indices)))
