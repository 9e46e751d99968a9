"""One sequence of tokens, fed a piece at a time."""

from numpy.typing import ArrayLike

from edgellm.errors import EdgellmError
from edgellm.runtime.cache.state import Snapshot, Source
from edgellm.runtime.engine import Engine, Logits, Taps
from edgellm.runtime.slots import Slots
from edgellm.runtime.text.tokenizer import checked_ids


class Sequence:
    def __init__(
        self, engine: Engine, source: Source | None = None, taps: Taps | None = None
    ) -> None:
        self._engine = engine
        self._slots = Slots(engine, 1, source)
        self._slots.taps = taps or {}
        self._intact = True  # false while a step may have changed only part of the state
        self.length = 0

    def snapshot(self) -> Snapshot:
        """A copy of everything that the sequence remembers."""
        self._check_intact()
        return self._slots.snapshot(0, self.length)

    def restore(self, snapshot: Snapshot) -> None:
        """Go back, or forward, to a snapshot of any sequence of this model."""
        if not isinstance(snapshot, Snapshot) or not snapshot.fits(self._engine.manifest):
            raise EdgellmError("That is not a snapshot of this model. Take one with `snapshot()`.")
        self._slots.make_room(0, self.length, snapshot.length)
        self._intact = False
        self._slots.restore(0, snapshot)
        self.length = snapshot.length
        self._intact = True

    def _check_intact(self) -> None:
        if not self._intact:
            raise EdgellmError(
                "A step of this sequence failed or was interrupted, after it changed the state. "
                "Restore a snapshot, or start a new sequence."
            )

    def feed(self, ids: ArrayLike, *, all_logits: bool = False) -> Logits:
        """Append tokens. Returns logits [vocab] for the last, or [len(ids), vocab] for all."""
        manifest = self._engine.manifest
        self._check_intact()
        tokens = checked_ids(ids, manifest.vocab_size, manifest.context, self.length)
        self._slots.make_room(0, self.length, self.length + len(tokens))
        # Writing KV a second time is harmless, but a recurrence would take the tokens twice.
        self._intact = not self._slots.is_recurrent
        logits = self._slots.feed(0, self.length, tokens, self._advance, all_logits=all_logits)
        self._intact = True
        return logits

    def _advance(self, tokens: int) -> None:
        self.length += tokens
