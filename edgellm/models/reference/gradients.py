"""How much an error at any place in a model would move its predictions.

Draw each next token from the model's own distribution, and let g be the gradient of their log
probabilities at some activations. A small error d there then adds (g . d)^2 / 2 to the KL
divergence, in expectation. One backward pass gives g everywhere.

An encoder predicts nothing. Its g comes from noise, and gives the squared error of its states.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from edgellm.models.reference.packing import every_output, pack
from edgellm.models.reference.streaming import Streamed
from edgellm.models.step import empty_state
from edgellm.models.weights import row_slices
from edgellm.ops.moe import mix
from edgellm.ops.registry import DEFINITIONS

# Told a matrix's name, the first of its rows in a product (None for a lookup), and g at the result.
Listener = Callable[[str, int | None, Tensor], None]

# Run again when needed, or they would save a whole state, or many cells, for every token.
_RUN_AGAIN = {
    getattr(torch.ops.edgellm, name).default
    for name in ("selective_scan", "modal_scan", "sparse_attention")
}
_KEPT_VALUES = 4096  # smaller tensors are not worth a trip to disk


def backpropagate(
    weights: Streamed,
    ids: Sequence[int],
    listener: Listener,
    scratch: Path | None = None,
    first: int = 0,
) -> None:
    """What the backward pass needs waits in a file in `scratch`, so memory does not grow.

    Only the predictions from the index `first` on count.
    """
    tokens, step = pack(weights.model, [ids], device=weights.device)
    with torch.device(weights.device):
        step.state.update(empty_state(weights.model.state_specs("float32"), 1, len(ids)))
    wanted, random = every_output(weights.model, tokens), torch.Generator().manual_seed(sum(ids))
    with torch.enable_grad(), _saving_to_disk(scratch):
        with _Differentiable(weights, listener):
            outputs = weights.call(tokens, step, wanted)
        if wanted is None:
            return outputs.backward(torch.randn(outputs.shape, generator=random).to(outputs))
        gradient = outputs.detach().softmax(1)
        draws = torch.rand(len(ids), 1, generator=random)
        drawn = torch.searchsorted(gradient.cumsum(1), draws.to(gradient.device))
        gradient[wanted, drawn[:, 0].clamp(max=gradient.shape[1] - 1)] -= 1
        gradient[:first] = 0
        outputs.backward(gradient)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.transposed = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None


class _Differentiable(TorchFunctionMode):
    def __init__(self, weights: Streamed, listener: Listener) -> None:
        super().__init__()
        self._weights, self._listener = weights, listener

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours, names = torch.ops.edgellm, self._weights.names
        if op is ours.linear.default and id(args[1]) in names:
            x, weight, bias = args
            y = self._multiply(x, weight, 0, len(weight))
            return y if bias is None else y + bias
        if op is ours.experts.default:
            return mix(self._multiply, *args)
        if op is ours.embedding.default:
            rows = self._weights.look_up(*args).requires_grad_()
            rows.register_hook(partial(self._listener, names[id(args[1])], None))
            return rows
        if op in _RUN_AGAIN:
            return checkpoint(DEFINITIONS[op], *args, use_reentrant=False)
        return DEFINITIONS.get(op, op)(*args, **(kwargs or {}))

    def _multiply(self, x: Tensor, weight: Tensor, first: int, end: int) -> Tensor:
        name = self._weights.names[id(weight)]

        def backward(gradient: Tensor) -> Tensor:
            self._listener(name, first, gradient)
            total = gradient.new_zeros(len(gradient), weight.shape[1])
            for start, stop in row_slices(weight[first:end]):
                rows = self._weights.rows(name, first + start, first + stop)
                total.addmm_(gradient[:, start:stop], rows)
            return total

        forward = partial(self._weights.multiply, weight=weight, first=first, end=end)
        return _Product.apply(x, forward, backward)


@contextmanager
def _saving_to_disk(folder: Path | None) -> Iterator[None]:
    def save(tensor: Tensor) -> Callable[[], Tensor]:
        tensor = tensor.detach()
        if tensor.numel() < _KEPT_VALUES:
            return lambda: tensor
        offset, shape, dtype, device = file.seek(0, 2), tensor.shape, tensor.dtype, tensor.device
        file.write(tensor.cpu().contiguous().numpy().data)

        def load() -> Tensor:
            loaded = torch.empty(shape, dtype=dtype)
            file.seek(offset)
            file.readinto(loaded.numpy().data)
            return loaded.to(device)

        return load

    hooks = torch.autograd.graph.saved_tensors_hooks(save, lambda load: load())
    with TemporaryFile(dir=folder) as file, hooks:
        yield
