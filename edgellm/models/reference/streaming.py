"""The ops that take a matrix, on one slice of it at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from edgellm.models.language_model import LanguageModel
from edgellm.models.weights import Weights, matrices, row_slices, tensors
from edgellm.ops.moe import mix

# Given the name of a weight and the activations that meet it, returns the activations to use.
ActivationHook = Callable[[str, Tensor], Tensor]


class Streamed:
    """A model's weights. Its small tensors are in memory, and its matrices are read as used."""

    def __init__(
        self,
        model: LanguageModel,
        weights: Weights,
        hook: ActivationHook | None = None,
        device: str = "cpu",
    ) -> None:
        self.model, self._weights, self._hook, self.device = model, weights, hook, device
        self.names = {id(module.weight): name for name, module in matrices(model).items()}
        self.vectors = {
            name: self.rows(name, 0, len(tensor))
            for name, tensor in tensors(model).items()
            if id(tensor) not in self.names
        }

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._weights.rows(name, start, stop).to(self.device)

    def call(self, *arguments: object) -> Tensor:
        """Run the model, under a mode that takes over the ops that read matrices."""
        return torch.func.functional_call(self.model, self.vectors, arguments)

    def seen_by(self, weight: Tensor, x: Tensor) -> Tensor:
        return self._hook(self.names[id(weight)], x) if self._hook else x

    def multiply(self, x: Tensor, weight: Tensor, first: int, end: int) -> Tensor:
        """`x` times the rows `first` to `end` of a matrix."""
        x, y = self.seen_by(weight, x), x.new_empty(len(x), end - first)
        for start, stop in row_slices(weight[first:end]):
            rows = self.rows(self.names[id(weight)], first + start, first + stop)
            torch.mm(x, rows.T, out=y[:, start:stop])
        return y

    def look_up(self, ids: Tensor, weight: Tensor) -> Tensor:
        name, (unique, places) = self.names[id(weight)], ids.unique(return_inverse=True)
        rows = torch.cat([self._weights.rows(name, i, i + 1) for i in unique.tolist()])
        return rows.to(self.device)[places]


class StreamingMode(TorchDispatchMode):
    def __init__(self, weights: Streamed) -> None:
        super().__init__()
        self.weights = weights

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.edgellm.linear.default and id(args[1]) in self.weights.names:
            x, weight, bias = args
            y = self.product(x, weight)
            return y if bias is None else y.add_(bias)
        if op is torch.ops.edgellm.experts.default:
            return self.experts(*args)
        if op is torch.ops.edgellm.embedding.default:
            return self.weights.look_up(*args)
        return op(*args, **(kwargs or {}))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.weights.multiply(x, weight, 0, len(weight))

    def experts(self, *operands: Any) -> Tensor:
        return mix(self.weights.multiply, *operands)
