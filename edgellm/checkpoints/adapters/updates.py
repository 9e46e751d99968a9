"""What each kind of adapter does to a matrix, computed for one block of it at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from edgellm.checkpoints.adapters.config import AdapterConfig
from edgellm.checkpoints.mapping import slices_of
from edgellm.errors import EdgellmError

ALL = slice(None)


@dataclass(frozen=True)
class Lazy:
    """A matrix that is never held whole. A layer's is [outputs, inputs]."""

    shape: tuple[int, ...]
    block: Callable[[slice, slice], Tensor]

    @property
    def transposed(self) -> "Lazy":
        return Lazy(self.shape[::-1], lambda rows, columns: self.block(columns, rows).T)

    def whole(self) -> Tensor:
        return self.block(ALL, ALL)

    def __matmul__(self, other: "Lazy") -> "Lazy":
        if len(self.shape) != 2 or len(other.shape) != 2 or self.shape[1] != other.shape[0]:
            raise Mismatch(f"has factors of {list(self.shape)} and {list(other.shape)}")
        shape = (self.shape[0], other.shape[1])
        return Lazy(shape, lambda rows, columns: self.block(rows, ALL) @ other.block(ALL, columns))

    def combined(self, other: "Lazy", combine: Callable[[Tensor, Tensor], Tensor]) -> "Lazy":
        if other.shape != self.shape:
            raise Mismatch(f"is for {list(other.shape)}, and the model has {list(self.shape)}")
        return Lazy(self.shape, lambda *part: combine(self.block(*part), other.block(*part)))

    def plus(self, other: "Lazy", scale: float) -> "Lazy":
        return self.combined(other, lambda first, second: first + scale * second)


class Mismatch(EdgellmError):
    """An adapter's tensors do not fit each other or their layer. The caller names the layer."""


class Factors(dict[str, Lazy]):
    """An adapter's tensors for one layer, by PEFT's names for them."""

    def __missing__(self, name: str) -> Lazy:
        raise Mismatch(f"lacks {name}")


def lora_scale(config: AdapterConfig, module: str, rank: int) -> float:
    if rank < 1:
        raise Mismatch("has a rank of 0")
    return config.alpha_of(module) / (math.sqrt(rank) if config.use_rslora else rank)


def updated(base: Lazy, factors: Factors, config: AdapterConfig, module: str) -> Lazy:
    match config.peft_type:
        case "IA3":
            return base.combined(_broadcast(factors["ia3_l"], base.shape), torch.mul)
        case "ADALORA":
            right = factors["lora_A"]
            right = right.combined(_broadcast(factors["lora_E"], right.shape), torch.mul)
            scale = config.lora_alpha / (config.init_r + 1e-5)
            return base.plus(factors["lora_B"] @ right, scale)
        case "LOHA":
            first, second = (factors[f"hada_w{i}_a"] @ factors[f"hada_w{i}_b"] for i in "12")
            delta = first.combined(second, torch.mul)
        case "LOKR":
            names = ("lokr_w1", "lokr_w2")
            pair = (factors.get(n) or factors[f"{n}_a"] @ factors[f"{n}_b"] for n in names)
            delta = _kronecker(*pair)
        case _:
            return _lora(base, factors, config, module)
    return base.plus(delta, config.alpha_of(module) / config.rank_of(module))


def _lora(base: Lazy, factors: Factors, config: AdapterConfig, module: str) -> Lazy:
    is_table = "lora_embedding_A" in factors
    left, right = (factors[("lora_embedding_" if is_table else "lora_") + side] for side in "BA")
    rank = right.shape[0]
    scale = lora_scale(config, module, rank)
    merged = base.plus(left @ right, scale)
    if config.base_init == "pissa" and not is_table:
        merged = merged.plus(_projection(base, lambda w: _leading_directions(w, rank)), -1)
    if config.base_init == "olora" and not is_table:
        merged = merged.plus(_projection(base, lambda w: w[:, :rank]), -scale)
    magnitudes = factors.get("lora_magnitude_vector")
    return _with_row_norms(merged, magnitudes) if magnitudes else merged


def _broadcast(vector: Lazy, shape: tuple[int, ...]) -> Lazy:
    if vector.shape not in {(shape[0], 1), (1, shape[-1])}:
        raise Mismatch(f"is for {list(vector.shape)}, and the model has {list(shape)}")
    return Lazy(shape, lambda rows, columns: vector.whole().expand(shape)[rows, columns])


def _kronecker(outer: Lazy, inner: Lazy) -> Lazy:
    height, width = inner.shape[0], inner.shape[-1]
    shape = (outer.shape[0] * height, outer.shape[-1] * width)

    def block(rows: slice, columns: slice) -> Tensor:
        i, j = torch.arange(shape[0])[rows, None], torch.arange(shape[1])[columns]
        return outer.whole()[i // height, j // width] * inner.whole()[i % height, j % width]

    return Lazy(shape, block)


def _with_row_norms(matrix: Lazy, magnitudes: Lazy) -> Lazy:
    """DoRA learns each output's norm apart from its direction."""
    if magnitudes.shape != (matrix.shape[0], 1):
        raise Mismatch(f"has {magnitudes.shape[0]} magnitudes for {matrix.shape[0]} outputs")

    @cache
    def scales() -> Tensor:
        norms = [matrix.block(rows, ALL).norm(dim=1) for rows in slices_of(matrix.shape)]
        return magnitudes.whole() / torch.cat(norms)[:, None]

    return Lazy(matrix.shape, lambda rows, columns: matrix.block(rows, columns) * scales()[rows])


def _projection(matrix: Lazy, span: Callable[[Tensor], Tensor]) -> Lazy:
    """The matrix's part in the space of the columns that `span` makes of it. Only this reads a
    matrix whole, once, and it keeps two thin factors."""

    @cache
    def thin() -> tuple[Tensor, Tensor]:
        whole = matrix.whole()
        basis = torch.linalg.qr(span(whole)).Q
        return basis, basis.T @ whole

    return Lazy(matrix.shape, lambda rows, columns: thin()[0][rows] @ thin()[1][:, columns])


def _leading_directions(matrix: Tensor, rank: int) -> Tensor:
    """Spans the first left singular vectors. The smaller Gram matrix costs less than an SVD."""
    tall = len(matrix) > matrix.shape[1]
    precise = matrix.double()
    gram = precise.T @ precise if tall else precise @ precise.T
    vectors = torch.linalg.eigh(gram).eigenvectors[:, -rank:]
    return (precise @ vectors if tall else vectors).float()


def with_rows(table: Lazy, ids: list[int], trained: Lazy) -> Lazy:
    """A table whose rows for `ids` were trained on their own."""
    if trained.shape != (len(ids), table.shape[1]):
        raise Mismatch(f"has rows of {list(trained.shape)} for {len(ids)} tokens")
    places = torch.full(table.shape[:1], -1)
    places[ids] = torch.arange(len(ids))

    def block(rows: slice, columns: slice) -> Tensor:
        part, found = table.block(rows, columns), places[rows] >= 0
        if found.any():
            part[found] = trained.block(ALL, columns)[places[rows][found]]
        return part

    return Lazy(table.shape, block)


def resized(matrix: Lazy, count: int, *, zeros: bool = False) -> Lazy:
    """Cut to `count` rows, or padded with the mean row, which transformers gives a new token."""
    present = matrix.shape[0]

    @cache
    def filler() -> Tensor:
        total = sum(matrix.block(rows, ALL).double().sum(0) for rows in slices_of(matrix.shape))
        return torch.zeros(matrix.shape[1]) if zeros else torch.as_tensor(total / present).float()

    def block(rows: slice, columns: slice) -> Tensor:
        start, stop, _ = rows.indices(count)
        parts = [matrix.block(slice(start, min(stop, present)), columns)] if start < present else []
        if stop > present:
            parts.append(filler()[columns].expand(stop - max(start, present), -1))
        return torch.cat(parts)

    return Lazy((count, matrix.shape[1]), block)
