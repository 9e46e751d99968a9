"""What a model is given for one run, beside its token ids."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """Packed tokens. `slots`, `positions` and `lengths` are int64 [tokens]."""

    slots: Tensor
    positions: Tensor
    lengths: Tensor  # of the token's sequence, once all that was fed with it is in
    state: dict[str, Tensor]  # a layer replaces its entries as it runs

    def select(self, rows: Tensor) -> "Step":
        """The same step, for some of its tokens."""
        return replace(
            self,
            slots=self.slots.index_select(0, rows),
            positions=self.positions.index_select(0, rows),
            lengths=self.lengths.index_select(0, rows),
        )
