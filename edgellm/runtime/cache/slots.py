"""Several sequences that advance together, each in a slot of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgellm.bundle.state import RecurrentState
from edgellm.runtime.cache.cpu_state import State
from edgellm.runtime.cache.state import SequenceState, Snapshot, Source
from edgellm.runtime.engine import Engine, Logits, Step

OnStep = Callable[[int], object] | None  # told how many tokens each run of the graph took


@dataclass(frozen=True)
class Chunk:
    slot: int
    start: int  # the position of the first id
    ids: Sequence[int]
    end: int  # the sequence's length, once all that is being fed is in
    wanted: int = 1  # how many of the last tokens get logits

    def step(self, slot: int) -> Step:
        return Step.of(self.ids, self.start, self.end, self.wanted, slot)


class Slots:
    """The slots take turns if they are `apart`, or if the graph takes one sequence, as on a GPU."""

    def __init__(
        self, engine: Engine, count: int, source: Source | None = None, *, apart: bool = False
    ) -> None:
        self._engine, self._count, self._source = engine, count, source
        self._mixed = engine.manifest.mixed_steps and not apart
        self._states: dict[int, SequenceState] = {}
        self.recurrent = any(isinstance(spec, RecurrentState) for spec in engine.manifest.state)

    def _place(self, slot: int) -> tuple[SequenceState, int]:
        key, own = (0, slot) if self._mixed else (slot, 0)
        if key not in self._states:
            self._states[key] = self._engine.new_state(self._count if self._mixed else 1)
        return self._states[key], own

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        self._engine.check_scratch(tokens - length)
        state, own = self._place(slot)
        state.make_room(own, length, tokens)

    def release(self, slot: int) -> None:
        if not self._mixed:
            self._states.pop(slot, None)
        elif isinstance(shared := self._states.get(0), State):
            shared.release(slot)

    def snapshot(self, slot: int, length: int) -> Snapshot:
        state, own = self._place(slot)
        return replace(state.snapshot(own, length), source=self._source)

    def mark(self, slot: int, length: int) -> Snapshot | None:
        """What to restore to undo the next step. KV needs nothing, as it is only written again."""
        if not self.recurrent:
            return None
        # The CPU restores only what a snapshot has, and one token's has every recurrent tensor.
        return self.snapshot(slot, 1 if isinstance(self._place(slot)[0], State) else length)

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        state, own = self._place(slot)
        state.restore(own, snapshot)
        self._source = snapshot.source

    def run(self, feeds: Sequence[Chunk], logits: Logits | None = None) -> Logits:
        """The wanted logits of each feed in turn. Together, the feeds must fit one step."""
        if logits is None:
            rows = sum(feed.wanted for feed in feeds)
            logits = np.empty((rows, self._engine.manifest.vocab_size), np.float32)
        done = 0
        for group in [feeds] if self._mixed else ([feed] for feed in feeds):
            step = Step.joined([feed.step(self._place(feed.slot)[1]) for feed in group])
            state, rows = self._place(group[0].slot)[0], len(step.wanted)
            self._engine.run(step, state, logits[done : done + rows], source=self._source)
            done += rows
        return logits

    def feed(self, slot: int, start: int, ids: Sequence[int], on_step: OnStep = None) -> Logits:
        """Any count of tokens. Returns the last one's logits."""
        size, end = self._engine.manifest.step_tokens, start + len(ids)
        for at in range(0, len(ids), size):
            logits = self.run(
                [Chunk(slot, start + at, ids[at : at + size], end, int(at + size >= len(ids)))]
            )
            if on_step:
                on_step(len(ids[at : at + size]))
        return logits[0]
