"""The float32 reference, with which bundles are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgellm.bundle.state import KvDtype
from edgellm.models.language_model import LanguageModel
from edgellm.models.reference.packing import pack_sequence
from edgellm.models.reference.streaming import ActivationHook, WeightProvider
from edgellm.models.step import Step, empty_state
from edgellm.models.weights import Weights


class Reference:
    def __init__(
        self, model: LanguageModel, weights: Weights, kv_dtype: KvDtype = "float32"
    ) -> None:
        self.model = model
        self._weights = weights
        self._kv_dtype = kv_dtype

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
        tokens, step = pack_sequence(self.model, ids, source, self._kv_dtype)
        step = replace(step, lengths=sizes.cumsum(0).repeat_interleave(sizes))
        return self._run(tokens, step, torch.arange(first, len(ids)), hook)

    def encode(
        self, inputs: dict[str, NDArray[np.int64]], hook: ActivationHook | None = None
    ) -> tuple[Tensor, Tensor]:
        """An encoder's outputs at the logit indices, and the hidden state of every token."""
        given = {name: torch.from_numpy(array) for name, array in inputs.items()}
        hidden: list[Tensor] = []
        with self.model.stack()[-1].register_forward_hook(lambda _m, _in, x: hidden.append(x)):
            return self._run(given["ids"], Step.of(given, {}), given["wanted"], hook), hidden[0]

    def feed(self, chunks: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """The logits of each chunk of one sequence in turn."""
        state = empty_state(self.model.state_specs(self._kv_dtype), 1, sum(map(len, chunks)))
        end = 0
        for chunk in chunks:
            rows = torch.arange(len(chunk))
            start, end = end, end + len(chunk)
            step = Step(torch.zeros_like(rows), start + rows, torch.full_like(rows, end), state)
            yield self._run(torch.tensor(chunk), step, rows, None)

    @torch.no_grad()
    def _run(self, ids: Tensor, step: Step, rows: Tensor, hook: ActivationHook | None) -> Tensor:
        return WeightProvider(self.model, self._weights, hook).run(ids, step, rows)
