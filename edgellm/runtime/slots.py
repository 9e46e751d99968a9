"""Several sequences that advance together, each in a slot of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from edgellm.runtime.cache.cache import Cache
from edgellm.runtime.cache.state import Source
from edgellm.runtime.engine import Engine, Logits, Step, Taps


class Chunk(NamedTuple):
    """The part of one sequence's new tokens that goes into one step."""

    slot: int
    start: int  # the position of the first id
    ids: Sequence[int]
    end: int  # the sequence's length, once this chunk and those after it are in
    num_logits: int = 1  # how many of the tokens just before `end` get logits

    @property
    def logit_rows(self) -> int:
        """How many of those lie in this chunk."""
        return max(0, min(len(self.ids), self.start + len(self.ids) - self.end + self.num_logits))


class Slots(Cache):
    """A cache on an engine. Its slots take turns if the graph takes one sequence, as on a GPU."""

    def __init__(
        self, engine: Engine, count: int, source: Source | None = None, *, apart: bool = False
    ) -> None:
        mixed = engine.manifest.mixed_steps and not apart
        new_buffers = partial(engine.backend.new_buffers, count if mixed else 1)
        super().__init__(engine.manifest, new_buffers, mixed)
        self._engine = engine
        self.source = source
        self.taps: Taps = {}

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        self._engine.check_scratch(tokens - length)
        self.grow(slot, length, tokens)

    def run(self, chunks: Sequence[Chunk], logits: Logits | None = None) -> Logits:
        """Each chunk's rows of logits, in turn. Together, the chunks must fit one step."""
        if logits is None:
            rows = sum(chunk.logit_rows for chunk in chunks)
            logits = np.empty((rows, self._manifest.vocab_size), np.float32)
        done = 0
        for group in [chunks] if self._mixed else ([chunk] for chunk in chunks):
            step = self._packed(group)
            buffers, _ = self.locate(group[0].slot)
            rows = len(step.logit_indices)
            self._engine.run(step, buffers, logits[done : done + rows], self.source, self.taps)
            done += rows
        return logits

    def feed(
        self,
        slot: int,
        start: int,
        ids: Sequence[int],
        on_step: Callable[[int], object] | None = None,
        *,
        all_logits: bool = False,
    ) -> Logits:
        """Chunked prefill of any number of tokens. `on_step` is told each chunk's size.

        Returns logits [vocab] for the last token, or [len(ids), vocab] for all.
        """
        size = self._manifest.step_tokens
        logits = np.empty((len(ids) if all_logits else 1, self._manifest.vocab_size), np.float32)
        for at in range(0, len(ids), size):
            part = ids[at : at + size]
            chunk = Chunk(slot, start + at, part, start + len(ids), len(logits))
            self.run([chunk], logits[at:] if all_logits else logits)
            if on_step:
                on_step(len(part))
        return logits if all_logits else logits[0]

    def _packed(self, chunks: Sequence[Chunk]) -> Step:
        ids: list[int] = []
        slots: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []
        logit_indices: list[int] = []
        for chunk in chunks:
            count = len(chunk.ids)
            ids += chunk.ids
            slots += [chunk.slot if self._mixed else 0] * count
            positions += range(chunk.start, chunk.start + count)
            lengths += [chunk.end] * count
            logit_indices += range(len(ids) - chunk.logit_rows, len(ids))
        # One array, since each call of NumPy costs more than a few tokens do.
        rows = np.array([ids, slots, positions, lengths], np.int64)
        return Step(rows[0], rows[1], rows[2], rows[3], np.array(logit_indices, np.int64))
