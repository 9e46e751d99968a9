"""Products and lookups on weights that stay packed, in the CPU kernels' tiles."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from edgellm.bundle.manifest import BLOCK, TILE_ROWS
from edgellm.exporters.mlir.functions import Functions
from edgellm.ops.moe import activate_expert


@dataclass(frozen=True)
class Packed:
    """Four bytes of a tile's row are one word, so a block has as many words as a code has bits."""

    words: Tensor  # int32 [tiles, blocks, bits, 16]
    scales: Tensor  # float16 [tiles, blocks, 16]
    rows: int
    columns: int


pytree.register_dataclass(Packed)
Weight = Tensor | Packed


def is_single(x: Tensor) -> bool:
    """Whether it has one row in every run, as in a decode step."""
    return isinstance(x.shape[0], int) and x.shape[0] == 1


def _split(words: Tensor) -> tuple[Tensor, Tensor | None]:
    """The words of codes, and for INT5 their top bits, shifted to line up word by word."""
    if words.shape[-2] != 5:
        return words, None
    pairs = torch.arange(0, 8, 2, dtype=torch.int32, device=words.device)[:, None]
    return words[..., :4, :], _shifted(words[..., 4, :].unsqueeze(-2), pairs)


def _codes(words: Tensor, tops: Tensor | None, place: int | Tensor, places: int) -> Tensor:
    """The centred code at one of the 4 or 8 places in each word."""
    if places == 4:
        return ((_shifted(words, 8 * place) & 255) - 128).float()
    low = _shifted(words, 4 * place) & 15
    if tops is None:
        return (low - 8).float()
    return (low + ((_shifted(tops, (place & 6) * 4 + (place & 1)) & 1) << 4) - 16).float()


def _shifted(words: Tensor, by: int | Tensor) -> Tensor:
    return words >> by if isinstance(by, int) else torch.bitwise_right_shift(words, by)


def _values(packed: Tensor, scales: Tensor) -> Tensor:
    """[tiles, blocks, words, places, rows]."""
    words, tops = pytree.tree_map_only(Tensor, lambda part: part[:, :, :, None], _split(packed))
    places = BLOCK // words.shape[2]
    each = torch.arange(places, dtype=torch.int32, device=words.device)[:, None]
    codes = _codes(words, tops, each, places)
    # Widened after the broadcast, or the compiler writes out a float32 copy of the scales.
    return codes * scales[:, :, None, None].expand(codes.shape).float()


def _times_vector(x: Tensor, weight: Weight) -> Tensor:
    """A vector times a matrix, or each of a stack of vectors times its own."""
    if isinstance(weight, Tensor):
        return (x.unsqueeze(-2) * weight.float()).sum(-1)
    words, tops = _split(weight.words)
    places = BLOCK // words.shape[-2]
    x = functional.pad(x, (0, -weight.columns % BLOCK)) if weight.columns % BLOCK else x
    x = x.unflatten(-1, (-1, BLOCK // places, places))
    x = x if x.ndim == 3 else x[:, None]
    # Places are written out, so that the compiler's vectors run across a tile's rows.
    terms = (_codes(words, tops, i, places) * x[..., i, None] for i in range(places))
    by_word = reduce(torch.add, terms)
    blocks = reduce(torch.add, (by_word[..., i, :] for i in range(words.shape[-2])))
    return (blocks * weight.scales.float()).sum(-2).flatten(-2)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if is_single(x):
        y = _times_vector(x[0], weight)[None]
        y = y[:, : weight.rows] if isinstance(weight, Packed) else y
    elif isinstance(weight, Tensor):
        y = x.mm(weight.float().t())
    else:
        matrix = _values(weight.words, weight.scales).permute(0, 4, 1, 2, 3)
        y = x.mm(matrix.flatten(2).flatten(0, 1)[: weight.rows, : weight.columns].t())
    return y if bias is None else y + bias


def embedding(ids: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.index_select(0, ids).float()
    tiles, rows = ids.div(TILE_ROWS, rounding_mode="trunc"), ids & (TILE_ROWS - 1)
    words, scales = (part.index_select(0, tiles) for part in (weight.words, weight.scales))
    words = words.gather(3, rows[:, None, None, None].expand(*words.shape[:3], 1))
    scales = scales.gather(2, rows[:, None, None].expand(*scales.shape[:2], 1))
    return _values(words, scales).flatten(1)[:, : weight.columns]


def experts(
    functions: Functions,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Weight,
    down: Weight,
    count: int,
    activation: int,
    gated: int,
    limit: float,
) -> Tensor:
    """A token at a time, so that only its own experts are read."""
    layer = (up, down, count, activation, gated, limit)
    if is_single(x):
        return _chosen_experts(x, chosen, shares, *layer)
    return functions.loop(_each_token, torch.zeros_like(x), (x, chosen, shares), layer)


def _each_token(row: int, y: Tensor, routed: tuple[Tensor, ...], layer: tuple[Any, ...]) -> Tensor:
    x, chosen, shares = (part.select(0, row)[None] for part in routed)
    return y.slice_scatter(_chosen_experts(x, chosen, shares, *layer), 0, row, row + 1)


def _chosen_experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    up: Weight,
    down: Weight,
    count: int,
    *gating: Any,
) -> Tensor:
    def taken(stack: Tensor) -> Tensor:
        return stack.unflatten(0, (count, -1)).index_select(0, chosen[0])

    up = pytree.tree_map_only(Tensor, lambda stack: taken(stack).flatten(0, 1), up)
    inner = activate_expert(_times_vector(x[0], up).view(chosen.shape[1], -1), *gating)
    inner = inner[:, : down.shape[1] if isinstance(down, Tensor) else down.columns]
    outputs = _times_vector(inner, pytree.tree_map_only(Tensor, taken, down))
    return (outputs[:, : x.shape[1]] * shares.t()).sum(0, keepdim=True)
