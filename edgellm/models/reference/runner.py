"""Running a Torch definition while its weights stay on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgellm.bundle.manifest import KvDtype
from edgellm.models.language_model import LanguageModel
from edgellm.models.reference.packing import pack
from edgellm.models.reference.streaming import ActivationHook, Streamed, StreamingMode
from edgellm.models.step import Step, empty_state
from edgellm.models.weights import Weights


class Reference:
    """The model in float32."""

    def __init__(
        self, model: LanguageModel, weights: Weights, kv_dtype: KvDtype = "float32"
    ) -> None:
        self._model, self._weights = model, weights
        self._state = model.state_specs(kv_dtype)

    def logits(
        self,
        ids: Sequence[int],
        *,
        first: int = 0,
        chunks: Sequence[int] | None = None,
        hook: ActivationHook | None = None,
        source: Sequence[int] | None = None,
    ) -> Tensor:
        """Logits for the tokens from index `first`, as if `ids` were fed in these `chunks`."""
        sizes = torch.tensor(chunks or [len(ids)])
        tokens, step = pack(self._model, [ids], [source] if source else None)
        lengths, state = (
            sizes.cumsum(0).repeat_interleave(sizes),
            empty_state(self._state, 1, len(ids)),
        )
        step = replace(step, lengths=lengths, state=state)
        return self._run(tokens, step, torch.arange(first, len(ids)), hook)

    def encode(
        self, inputs: dict[str, NDArray[np.int64]], hook: ActivationHook | None = None
    ) -> tuple[Tensor, Tensor]:
        """An encoder's outputs for the wanted tokens, and the hidden state of every token."""
        given = {name: torch.from_numpy(array) for name, array in inputs.items()}
        ids, wanted, states = given.pop("ids"), given.pop("wanted"), list[Tensor]()
        last = self._model.stack()[-1]
        with last.register_forward_hook(lambda _layer, _inputs, x: states.append(x)):
            return self._run(ids, Step(state={}, source=None, **given), wanted, hook), states[0]

    def feed(self, chunks: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """The logits of each chunk of one sequence in turn."""
        state, end = empty_state(self._state, 1, sum(map(len, chunks))), 0
        for chunk in chunks:
            rows = torch.arange(len(chunk))
            start, end = end, end + len(chunk)
            step = Step(torch.zeros_like(rows), start + rows, torch.full_like(rows, end), state)
            yield self._run(torch.tensor(chunk), step, rows, None)

    def _run(self, ids: Tensor, step: Step, wanted: Tensor, hook: ActivationHook | None) -> Tensor:
        weights = Streamed(self._model, self._weights, hook)
        with torch.no_grad(), StreamingMode(weights):
            return weights.call(ids, step, wanted)
