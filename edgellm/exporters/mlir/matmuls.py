"""Matmuls and lookups on weights that stay packed, in the CPU kernels' tiles."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from edgellm.bundle.formats import TILE_ROWS, WeightFormat, packed_format
from edgellm.exporters.mlir.functions import Call
from edgellm.ops.moe import activate_expert


@dataclass(frozen=True)
class Packed:
    """Four bytes of a tile's row are one word."""

    words: Tensor  # int32 [tiles, groups, words, 16]
    scales: Tensor  # float16 [tiles, groups, 16]
    rows: int
    columns: int


pytree.register_dataclass(Packed)
Weight = Tensor | Packed


def is_single(x: Tensor) -> bool:
    """Whether it has one row in every run, as in a decode step."""
    return isinstance(x.shape[0], int) and x.shape[0] == 1


def _split(words: Tensor) -> tuple[WeightFormat, Tensor, Tensor | None]:
    """The format, its words of codes, and for INT5 their top bits, lined up word by word."""
    form = packed_format(4 * words.shape[-2])
    if form.bits != 5:
        return form, words, None
    pairs = torch.arange(0, 8, 2, dtype=torch.int32, device=words.device)[:, None]
    return form, words[..., :4, :], _shifted(words[..., 4, :].unsqueeze(-2), pairs)


def _codes(form: WeightFormat, words: Tensor, tops: Tensor | None, place: int | Tensor) -> Tensor:
    """The centred code at one of the 4 or 8 places in each word."""
    bits = form.bits if tops is None else 4
    codes = _shifted(words, bits * place) & (2**bits - 1)
    if tops is not None:
        codes = codes + ((_shifted(tops, (place & 6) * 4 + (place & 1)) & 1) << 4)
    return (codes - form.zero_point).float()


def _shifted(words: Tensor, by: int | Tensor) -> Tensor:
    return words >> by if isinstance(by, int) else torch.bitwise_right_shift(words, by)


def _values(packed: Tensor, scales: Tensor) -> Tensor:
    """[tiles, groups, words, places, rows]."""
    form, *parts = _split(packed)
    words, tops = pytree.tree_map_only(Tensor, lambda part: part[:, :, :, None], parts)
    places = torch.arange(
        form.group_size // words.shape[2], dtype=torch.int32, device=words.device
    )[:, None]
    codes = _codes(form, words, tops, places)
    # Widened after the broadcast, or the compiler writes out a float32 copy of the scales.
    return codes * scales[:, :, None, None].expand(codes.shape).float()


def _times_vector(x: Tensor, weight: Weight) -> Tensor:
    """A vector times a matrix, or each of a stack of vectors times its own."""
    if isinstance(weight, Tensor):
        return (x.unsqueeze(-2) * weight.float()).sum(-1)
    form, words, tops = _split(weight.words)
    places = form.group_size // words.shape[-2]
    x = functional.pad(x, (0, padding)) if (padding := -weight.columns % form.group_size) else x
    x = x.unflatten(-1, (-1, words.shape[-2], places))
    x = x if x.ndim == 3 else x[:, None]
    # Places are written out, so that the compiler's vectors run across a tile's rows.
    terms = (_codes(form, words, tops, i) * x[..., i, None] for i in range(places))
    by_word = reduce(torch.add, terms)
    groups = reduce(torch.add, (by_word[..., i, :] for i in range(words.shape[-2])))
    return (groups * weight.scales.float()).sum(-2).flatten(-2)


def linear(call: Call) -> Tensor:
    x, weight = call.x, call.weight
    if is_single(x):
        y = _times_vector(x[0], weight)[None]
        y = y[:, : weight.rows] if isinstance(weight, Packed) else y
    elif isinstance(weight, Tensor):
        y = x.mm(weight.float().t())
    else:
        matrix = _values(weight.words, weight.scales).permute(0, 4, 1, 2, 3)
        y = x.mm(matrix.flatten(2).flatten(0, 1)[: weight.rows, : weight.columns].t())
    return y if call.bias is None else y + call.bias


def embedding(call: Call) -> Tensor:
    ids, weight = call.ids, call.weight
    if isinstance(weight, Tensor):
        return weight.index_select(0, ids).float()
    tiles = ids.div(TILE_ROWS, rounding_mode="trunc")
    rows = ids & (TILE_ROWS - 1)
    words, scales = (part.index_select(0, tiles) for part in (weight.words, weight.scales))
    words = words.gather(3, rows[:, None, None, None].expand(*words.shape[:3], 1))
    scales = scales.gather(2, rows[:, None, None].expand(*scales.shape[:2], 1))
    return _values(words, scales).flatten(1)[:, : weight.columns]


def experts(call: Call) -> Tensor:
    """A token at a time, so that only its experts are read."""
    if is_single(call.x):
        return _routed_experts(call, call.x, call.expert_ids, call.routing_weights)
    return call.functions.loop(_each_token, torch.zeros_like(call.x), call)


def _each_token(row: int, y: Tensor, call: Call) -> Tensor:
    token = (part.select(0, row)[None] for part in (call.x, call.expert_ids, call.routing_weights))
    return y.slice_scatter(_routed_experts(call, *token), 0, row, row + 1)


def _routed_experts(call: Call, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
    def taken(stack: Tensor) -> Tensor:
        return stack.unflatten(0, (call.count, -1)).index_select(0, expert_ids[0])

    up = pytree.tree_map_only(Tensor, lambda stack: taken(stack).flatten(0, 1), call.up)
    inner = _times_vector(x[0], up).view(expert_ids.shape[1], -1)
    inner = activate_expert(inner, call.activation, call.gated, call.limit)
    inner = inner[:, : call.down.shape[1] if isinstance(call.down, Tensor) else call.down.columns]
    outputs = _times_vector(inner, pytree.tree_map_only(Tensor, taken, call.down))
    return (outputs[:, : x.shape[1]] * routing_weights.t()).sum(0, keepdim=True)
