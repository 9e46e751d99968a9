"""One sequence of tokens, fed a piece at a time."""

import numpy as np
from numpy.typing import ArrayLike

from edgellm.errors import EdgellmError
from edgellm.runtime.cache.slots import Chunk, Slots
from edgellm.runtime.cache.state import Snapshot, Source
from edgellm.runtime.engine import Engine, Logits
from edgellm.runtime.text.tokenizer import checked_ids


class Sequence:
    def __init__(self, engine: Engine, source: Source | None = None) -> None:
        self._engine, self._slots = engine, Slots(engine, 1, source)
        self._whole = True  # false while a step may have changed only part of the state
        self.length = 0

    def snapshot(self) -> Snapshot:
        """A copy of everything that the sequence remembers."""
        self._check_whole()
        return self._slots.snapshot(0, self.length)

    def restore(self, snapshot: Snapshot) -> None:
        """Go back, or forward, to a snapshot of any sequence of this model."""
        if not isinstance(snapshot, Snapshot) or not snapshot.fits(self._engine.manifest):
            raise EdgellmError("That is not a snapshot of this model. Take one with `snapshot()`.")
        self._slots.make_room(0, self.length, snapshot.length)
        self._whole = False
        self._slots.restore(0, snapshot)
        self.length, self._whole = snapshot.length, True

    def _check_whole(self) -> None:
        if not self._whole:
            raise EdgellmError(
                "A step of this sequence failed or was interrupted, after it changed the state. "
                "Restore a snapshot, or start a new sequence."
            )

    def feed(self, ids: ArrayLike, *, all_logits: bool = False) -> Logits:
        """Append tokens. Returns logits [vocab] for the last, or [len(ids), vocab] for all."""
        manifest = self._engine.manifest
        self._check_whole()
        tokens = checked_ids(ids, manifest.vocab_size, manifest.context, self.length)
        end = self.length + len(tokens)
        self._slots.make_room(0, self.length, end)
        logits = np.empty((len(tokens) if all_logits else 1, manifest.vocab_size), np.float32)
        for start in range(0, len(tokens), manifest.step_tokens):
            chunk = tokens[start : start + manifest.step_tokens]
            wanted = len(chunk) if all_logits else int(self.length + len(chunk) == end)
            feed = Chunk(0, self.length, chunk, end, wanted)
            out = logits[start : start + wanted] if all_logits else logits
            # Writing KV a second time is harmless, but a recurrence would take the tokens twice.
            self._whole = not self._slots.recurrent
            self._slots.run([feed], out)
            self.length, self._whole = self.length + len(chunk), True
        return logits if all_logits else logits[0]
