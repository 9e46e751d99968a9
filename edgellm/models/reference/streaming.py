"""The weight provider: it runs a model in Torch, and reads each matrix in slices as ops need it.

A run is differentiable with respect to its activations. The backward pass reads the matrices
again, so they never stay in memory.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from edgellm.models.language_model import LanguageModel
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.ops.moe import mix
from edgellm.ops.schema import BY_OVERLOAD

# Given a matrix's name and its input, returns the input to multiply, such as a quantized one.
# Gradients pass straight through it.
ActivationHook = Callable[[str, Tensor], Tensor]


@dataclass(frozen=True)
class MatrixRows:
    """What one matmul reads: a whole matrix, or one expert's rows of it."""

    name: str
    first: int
    end: int

    def __len__(self) -> int:
        return self.end - self.first


class Observer:
    """Sees each use of a matrix. To see a gradient, it registers a hook on the output."""

    def before_matmul(self, rows: MatrixRows, x: Tensor) -> None:
        """`x` has been through the activation hook. The rows are read after this returns."""

    def after_matmul(self, rows: MatrixRows, x: Tensor, y: Tensor) -> None:
        """`y` includes any bias."""

    def after_lookup(self, name: str, y: Tensor) -> None:
        """`y` has a row of the table for each token."""

    def run_experts(self, *operands: Any) -> Tensor:
        """The `experts` op. An observer that needs to see other tokens can route them itself."""
        return mix(_matmul, *operands)


class WeightProvider:
    """Keeps a model's small tensors in memory, and leaves its matrices on disk."""

    def __init__(
        self,
        model: LanguageModel,
        weights: Weights,
        hook: ActivationHook | None = None,
        device: str = "cpu",
    ) -> None:
        self.model = model
        self.hook = hook
        self.device = device
        self.matrices = matrices(model)
        self.weights = weights
        self._small = {
            name: self.rows(name, 0, len(tensor))
            for name, tensor in tensors(model).items()
            if name not in self.matrices
        }

    def run(self, *inputs: object, observer: Observer | None = None) -> Tensor:
        streamed = {name: _Streamed(self, name, observer or Observer()) for name in self.matrices}
        with _EagerOps() if torch.is_grad_enabled() else nullcontext():
            return torch.func.functional_call(self.model, self._small | streamed, inputs)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        return self.weights.rows(name, start, stop).to(self.device)

    def slices(self, rows: MatrixRows, **size: int) -> Iterator[tuple[slice, Tensor]]:
        """The slices that `row_slices` cuts, each with its place among these rows."""
        shape = self.matrices[rows.name].weight[rows.first : rows.end]
        for start, stop in row_slices(shape, **size):
            yield slice(start, stop), self.rows(rows.name, rows.first + start, rows.first + stop)

    def look_up(self, name: str, ids: Tensor) -> Tensor:
        unique, inverse = ids.unique(return_inverse=True)
        rows = torch.cat([self.weights.rows(name, i, i + 1) for i in unique.tolist()])
        return rows.to(self.device)[inverse]


class _Streamed(Tensor):
    """Stands in for a matrix. It has a shape but no values, and takes over the ops that read it."""

    provider: WeightProvider
    key: str
    observer: Observer

    def __new__(cls, provider: WeightProvider, key: str, observer: Observer) -> "_Streamed":
        self = provider.matrices[key].weight.as_subclass(cls)
        self.provider = provider
        self.key = key
        self.observer = observer
        return self

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.edgellm.linear.default:
            x, weight, bias = args
            return _matmul(x, weight, 0, len(weight), bias)
        if op is torch.ops.edgellm.embedding.default:
            ids, table = args
            y = table.provider.look_up(table.key, ids).requires_grad_(torch.is_grad_enabled())
            table.observer.after_lookup(table.key, y)
            return y
        if op is torch.ops.edgellm.experts.default:
            return args[3].observer.run_experts(*args)
        return super().__torch_function__(op, types, args, kwargs)


def _matmul(x: Tensor, weight: Any, first: int, end: int, bias: Tensor | None = None) -> Tensor:
    rows = MatrixRows(weight.key, first, end)
    y = _Matmul.apply(x, rows, weight.provider, weight.observer)
    y = y if bias is None else y.add_(bias)
    weight.observer.after_matmul(rows, x, y)
    return y


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rows: MatrixRows, provider: WeightProvider, observer: Observer
    ) -> Tensor:
        ctx.rows = rows
        ctx.provider = provider
        x = provider.hook(rows.name, x) if provider.hook else x
        observer.before_matmul(rows, x)
        y = x.new_empty(len(x), len(rows))
        for place, weight in provider.slices(rows):
            torch.mm(x, weight.T, out=y[:, place])
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        width = ctx.provider.matrices[ctx.rows.name].weight.shape[1]
        total = gradient.new_zeros(len(gradient), width)
        for place, weight in ctx.provider.slices(ctx.rows):
            total.addmm_(gradient[:, place], weight)
        return total, None, None, None


class _EagerOps(TorchFunctionMode):
    """Autograd cannot see into a custom op, so this runs the op's eager definition instead."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = BY_OVERLOAD.get(op)
        if schema is None or _Streamed in types:
            return op(*args, **(kwargs or {}))
        if schema.recompute:
            return checkpoint(schema.definition, *args, use_reentrant=False)
        return schema.definition(*args, **(kwargs or {}))
