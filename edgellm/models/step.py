"""What a model is given for one run, beside its token ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgellm.bundle.state import StateSpec

Indices = Tensor | None  # of some of a step's tokens, or None for all


@dataclass(frozen=True)
class Step:
    """Packed tokens. `slots`, `positions` and `lengths` are int64 [tokens]."""

    slots: Tensor
    positions: Tensor
    lengths: Tensor  # of the token's sequence, at the end of the token's chunk
    state: dict[str, Tensor]  # a layer replaces its entries as it runs
    # The rows that a token attends to in full: of its text in an encoder, or of its source.
    starts: Tensor | None = None
    spans: Tensor | None = None
    types: Tensor | None = None
    source: "tuple[Tensor, Step] | None" = None  # ids and their step, if not yet encoded
    embeddings: Tensor | None = None  # [tokens, width], in place of the lookup of the ids

    @classmethod
    def of(cls, inputs: Mapping[str, Tensor], state: dict[str, Tensor]) -> "Step":
        """From a graph's inputs. One that a graph lacks is never read, so `positions` stands in."""
        positions = inputs["positions"]
        slots, lengths = (inputs.get(name, positions) for name in ("slots", "lengths"))
        starts, spans, types = map(inputs.get, ("starts", "spans", "types"))
        embeddings = inputs.get("embeddings")
        return cls(slots, positions, lengths, state, starts, spans, types, embeddings=embeddings)

    def select(self, rows: Indices) -> "Step":
        """The same step, for some of its tokens."""
        per_token = (self.slots, self.positions, self.lengths)
        slots, positions, lengths = (select(x, rows) for x in per_token)
        return replace(self, slots=slots, positions=positions, lengths=lengths)


def select(x: Tensor, rows: Indices) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


def empty_state(specs: Iterable[StateSpec], slots: int, entries: int) -> dict[str, Tensor]:
    return {
        s.name: torch.zeros(slots, *s.shape(entries), dtype=getattr(torch, s.dtype)) for s in specs
    }
