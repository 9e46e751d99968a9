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

import torch
from torch import Tensor

from edgellm.models.reference.packing import all_logit_indices, pack_sequence
from edgellm.models.reference.streaming import Observer, WeightProvider

_LEAST_OFFLOADED = 4096  # tensors with fewer values are not worth a trip to disk


def backpropagate(
    provider: WeightProvider,
    ids: Sequence[int],
    observer: Observer | None = None,
    scratch: Path | None = None,
    first: int = 0,
) -> None:
    """Saved activations wait in a file in `scratch`, so memory does not grow with the model.

    Only the predictions from the index `first` on count.
    """
    tokens, step = pack_sequence(provider.model, ids, device=provider.device)
    logit_indices = all_logit_indices(provider.model, tokens)
    random = torch.Generator().manual_seed(sum(ids))
    with torch.enable_grad(), _offload_activations(scratch):
        outputs = provider.run(tokens, step, logit_indices, observer=observer)
        if logit_indices is None:
            return outputs.backward(torch.randn(outputs.shape, generator=random).to(outputs))
        gradient = outputs.detach().softmax(1)
        draws = torch.rand(len(ids), 1, generator=random)
        sampled = torch.searchsorted(gradient.cumsum(1), draws.to(gradient.device))
        gradient[logit_indices, sampled[:, 0].clamp(max=gradient.shape[1] - 1)] -= 1
        gradient[:first] = 0
        outputs.backward(gradient)


def on_gradient(y: Tensor, callback: Callable[..., None], *arguments: object) -> None:
    """Pass the gradient at `y` after `arguments`. What depends on no token has no gradient."""
    if y.requires_grad:
        y.register_hook(partial(callback, *arguments))


@contextmanager
def _offload_activations(folder: Path | None) -> Iterator[None]:
    def save(tensor: Tensor) -> Callable[[], Tensor]:
        tensor = tensor.detach()
        if tensor.numel() < _LEAST_OFFLOADED:
            return lambda: tensor
        offset = file.seek(0, 2)
        shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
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
