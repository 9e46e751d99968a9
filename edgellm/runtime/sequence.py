"""One sequence of tokens, fed a piece at a time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from edgellm.bundle.manifest import RecurrentState
from edgellm.errors import EdgellmError
from edgellm.runtime.engine import Engine, Ids, Logits, Step
from edgellm.runtime.state import Snapshot


class Sequence:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.new_state()
        self._recurrent = any(isinstance(spec, RecurrentState) for spec in engine.manifest.state)
        self._whole = True  # false while a step may have changed only part of the state
        self.length = 0

    def snapshot(self) -> Snapshot:
        """A copy of everything that the sequence remembers."""
        self._check_whole()
        return self._state.snapshot(0, self.length)

    def restore(self, snapshot: Snapshot) -> None:
        """Go back, or forward, to a snapshot of any sequence of this model."""
        if not isinstance(snapshot, Snapshot) or not snapshot.fits(self._engine.manifest):
            raise EdgellmError("That is not a snapshot of this model. Take one with `snapshot()`.")
        state = self._state
        state.make_room(0, self.length, snapshot.length)
        self._whole = False
        state.restore(0, snapshot)
        self.length, self._whole = snapshot.length, True

    def _check_whole(self) -> None:
        if not self._whole:
            raise EdgellmError(
                "A step of this sequence failed or was interrupted, after it changed the state. "
                "Restore a snapshot, or start a new sequence."
            )

    def check(self, ids: ArrayLike) -> Ids:
        """`ids` as an array, or the reason why they cannot be fed."""
        manifest = self._engine.manifest
        try:
            tokens = np.asarray(ids)
        except ValueError:  # lists of unequal lengths
            tokens = np.empty(0)
        if tokens.ndim != 1 or tokens.size == 0 or tokens.dtype.kind not in "iu":
            raise EdgellmError("Token ids must be a flat list of one or more integers.")
        if tokens.min() < 0 or tokens.max() >= manifest.vocab_size:
            raise EdgellmError(f"Token ids must be from 0 to {manifest.vocab_size - 1}.")
        end = self.length + len(tokens)
        if end > manifest.context:
            raise EdgellmError(
                f"{end:,} tokens do not fit the model's context of {manifest.context:,}. "
                "Shorten the prompt."
            )
        self._state.make_room(0, self.length, end)
        return np.ascontiguousarray(tokens, np.int64)

    def feed(
        self,
        ids: ArrayLike,
        *,
        all_logits: bool = False,
        on_step: Callable[[int], object] | None = None,
    ) -> Logits:
        """Append tokens. Returns logits [vocab] for the last, or [len(ids), vocab] for all.

        `on_step` is told how many tokens each run of the graph took.
        """
        manifest = self._engine.manifest
        self._check_whole()
        tokens = self.check(ids)
        end = self.length + len(tokens)
        logits = np.empty((len(tokens) if all_logits else 1, manifest.vocab_size), np.float32)
        for start in range(0, len(tokens), manifest.step_tokens):
            chunk = tokens[start : start + manifest.step_tokens]
            step = Step.of(chunk, self.length, end, len(chunk) if all_logits else 1)
            out = logits[start : start + len(chunk)] if all_logits else logits
            # Writing KV a second time is harmless, but a recurrence would take the tokens twice.
            self._whole = not self._recurrent
            self._engine.run(step, self._state, out)
            self.length, self._whole = self.length + len(chunk), True
            if on_step:
                on_step(len(chunk))
        return logits if all_logits else logits[0]
