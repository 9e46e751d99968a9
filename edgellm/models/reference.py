"""Running a Torch definition while its weights stay on disk."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from edgellm.bundle.manifest import KvDtype
from edgellm.models.causal_lm import CausalLM
from edgellm.models.ops.mixture import mix
from edgellm.models.step import Step, empty_state
from edgellm.models.weights import Weights, matrices, row_slices, tensors

# Given the name of a weight and the activations that meet it, returns the activations to use.
ActivationHook = Callable[[str, Tensor], Tensor]


class Reference:
    """The model in float32. Only its vectors are in memory; matrices are read as they are used."""

    def __init__(
        self,
        model: CausalLM,
        weights: Weights,
        kv_dtype: KvDtype = "float32",
    ) -> None:
        self._model, self._weights = model, weights
        self._state = model.state_specs(kv_dtype)
        self._names = {id(module.weight): name for name, module in matrices(model).items()}
        self._vectors = {
            name: weights.rows(name, 0, len(tensor))
            for name, tensor in tensors(model).items()
            if id(tensor) not in self._names
        }

    def logits(
        self,
        ids: Sequence[int],
        *,
        first: int = 0,
        chunks: Sequence[int] | None = None,
        hook: ActivationHook | None = None,
    ) -> Tensor:
        """Logits for the tokens from index `first`, as if `ids` were fed in these `chunks`."""
        sizes = torch.tensor(chunks or [len(ids)])
        positions = torch.arange(len(ids))
        state = empty_state(self._state, 1, len(ids))
        lengths = sizes.cumsum(0).repeat_interleave(sizes)
        step = Step(torch.zeros_like(positions), positions, lengths, state)
        with torch.no_grad(), _Streaming(self._weights, self._names, hook):
            arguments = (torch.tensor(ids), step, positions[first:])
            return torch.func.functional_call(self._model, self._vectors, arguments)


class _Streaming(TorchDispatchMode):
    """Runs the ops that take a matrix on one slice of it at a time."""

    def __init__(
        self, weights: Weights, names: dict[int, str], hook: ActivationHook | None
    ) -> None:
        super().__init__()
        self._weights, self._names, self._hook = weights, names, hook

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.edgellm.linear.default and id(args[1]) in self._names:
            x, weight, bias = args
            y = self._multiply(x, weight, 0, len(weight))
            return y if bias is None else y + bias
        if op is torch.ops.edgellm.experts.default:
            return mix(self._multiply, *args)
        if op is torch.ops.edgellm.embedding.default:
            return self._embedding(*args)
        return op(*args, **(kwargs or {}))

    def _multiply(self, x: Tensor, weight: Tensor, first: int, end: int) -> Tensor:
        name = self._names[id(weight)]
        if self._hook:
            x = self._hook(name, x)
        y = x.new_empty(len(x), end - first)
        for start, stop in row_slices(weight[first:end]):
            y[:, start:stop] = x @ self._weights.rows(name, first + start, first + stop).T
        return y

    def _embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        name = self._names[id(weight)]
        unique, places = ids.unique(return_inverse=True)
        return torch.cat([self._weights.rows(name, i, i + 1) for i in unique.tolist()])[places]
