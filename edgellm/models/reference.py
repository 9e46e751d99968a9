"""Running a Torch definition while its weights stay on disk."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from edgellm.bundle.manifest import KvDtype
from edgellm.models.causal_lm import CausalLM
from edgellm.models.step import Step, empty_state
from edgellm.models.streaming import ActivationHook, Streamed, StreamingMode
from edgellm.models.weights import Weights


class Reference:
    """The model in float32."""

    def __init__(self, model: CausalLM, weights: Weights, kv_dtype: KvDtype = "float32") -> None:
        self._model, self._weights = model, weights
        self._state = model.state_specs(kv_dtype)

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
        lengths = sizes.cumsum(0).repeat_interleave(sizes)
        state = empty_state(self._state, 1, len(ids))
        step = Step(torch.zeros_like(positions), positions, lengths, state)
        return self._run(torch.tensor(ids), step, positions[first:], hook)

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
