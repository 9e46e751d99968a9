"""The decode loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from edgellm.runtime.sampling import Sampler
from edgellm.runtime.sequence import Sequence
from edgellm.runtime.streaming import Detokenizer, StopStrings


@dataclass(frozen=True)
class Limits:
    new_tokens: int
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]


class Generation(Iterator[str]):
    """A reply, as text pieces. `ids` and `finish_reason` fill in as it is read."""

    def __init__(
        self,
        sequence: Sequence,
        prompt_ids: list[int],
        sampler: Sampler,
        detokenizer: Detokenizer,
        limits: Limits,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.on_prefill: Callable[[int], object] | None = None  # told of each step's tokens
        self._sequence: Sequence | None = sequence
        self._sampler, self._detokenizer, self._limits = sampler, detokenizer, limits
        self._stops = StopStrings(limits.stop_strings)

    def __next__(self) -> str:
        try:
            while self._sequence is not None:
                if piece := self._advance(self._sequence):
                    return piece
        except BaseException:
            self._sequence = None  # it may hold part of what was being fed
            raise
        raise StopIteration

    def _advance(self, sequence: Sequence) -> str:
        if len(self.ids) >= self._limits.new_tokens:
            return self._finish("length")
        ids, on_step = (self.ids[-1:], None) if self.ids else (self.prompt_ids, self.on_prefill)
        token = self._sampler.sample(sequence.feed(ids, on_step=on_step))
        if token in self._limits.stop_ids:
            return self._finish("stop")
        self.ids.append(token)
        piece = self._stops.push(self._detokenizer.push(token))
        if self._stops.stopped:
            self.finish_reason, self._sequence = "stop", None
        return piece

    def _finish(self, reason: Literal["stop", "length"]) -> str:
        rest = self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        # Dropping the sequence gives its state back.
        self.finish_reason, self._sequence = "stop" if self._stops.stopped else reason, None
        return rest
