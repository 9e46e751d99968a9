"""Guessing a reply's next tokens, so that one step can check several.

A guess is kept only where the model's own draw equals it, so it never changes what is drawn.
"""

from typing import Protocol

import numpy as np

from edgellm.runtime.cache.slots import Slots
from edgellm.runtime.engine import Engine

_KEY_TOKENS = 3
_LONGEST_MATCH = 12
_TRUST = 0.1  # how far one outcome moves a hit rate
_FIRST_RATES = (0, 0, 0, 0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.9, 0.93)
_CATCH_UP_TOKENS = 256
_LONGEST_REST = 64


class Drafter(Protocol):
    def propose(self, ids: list[int], most: int, least_chance: float) -> list[int]:
        """Up to `most` tokens to follow `ids`, which only grows between calls.

        They end where the chance that all are right falls below `least_chance`.
        """


class Lookup:
    """Copies what followed the same tokens earlier in the sequence.

    Every guess is scored, proposed or not, so learning when to hold back costs no step.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._rates = list(_FIRST_RATES)  # by the length of the match
        self._seen = self._source = self._matched = 0

    def propose(self, ids: list[int], most: int, least_chance: float) -> list[int]:
        if not self._seen:
            self._seen = len(ids) - 1
            keys = zip(*(ids[shift : self._seen] for shift in range(_KEY_TOKENS)), strict=False)
            self._followers = {key: at for at, key in enumerate(keys, _KEY_TOKENS)}
        for end in range(self._seen + 1, len(ids) + 1):
            self._take(ids, end)
        self._seen, chance, count = len(ids), 1.0, 0
        while count < most:
            chance *= self._rates[min(self._matched + count, _LONGEST_MATCH)]
            if chance < least_chance:
                break
            count += 1
        period = len(ids) - self._source
        return [ids[self._source + ahead % period] for ahead in range(count)]

    def _take(self, ids: list[int], end: int) -> None:
        key = tuple(ids[max(end - _KEY_TOKENS, 0) : end])
        if matched := min(self._matched, _LONGEST_MATCH):
            hit = ids[self._source] == ids[end - 1]
            self._rates[matched] += _TRUST * (hit - self._rates[matched])
            self._source, self._matched = self._source + 1, (matched + 1) * hit
        if not self._matched and key in self._followers:
            self._source, self._matched = self._followers[key], _KEY_TOKENS
            while self._matched < min(self._source, _LONGEST_MATCH) and (
                ids[self._source - 1 - self._matched] == ids[end - 1 - self._matched]
            ):
                self._matched += 1
        self._followers[key] = end


class DraftModel:
    """A smaller model's likeliest tokens, wherever the lookup has none."""

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._slots, self._lookup = Slots(engine, 1), Lookup()
        self._manifest, self._vocab_size = engine.manifest, vocab_size
        self._fed = self._resting = self._rest = 0
        self._first_guess: int | None = None

    def propose(self, ids: list[int], most: int, least_chance: float) -> list[int]:
        if len(ids) == self._fed:  # the step that was to check the last guesses never ran
            return []
        if self._first_guess is not None:  # each miss in a row makes it rest for longer
            missed = ids[self._fed] != self._first_guess
            self._rest = min(2 * self._rest + 1, _LONGEST_REST) if missed else 0
            self._resting, self._first_guess = self._rest // 2, None
        self._resting -= 1
        if (copied := self._lookup.propose(ids, most, least_chance)) or self._resting >= 0:
            return copied
        # A long prompt is read a part at a time, so that it stalls no other reply.
        new, manifest = ids[self._fed : self._fed + _CATCH_UP_TOKENS], self._manifest
        if len(ids) + most > manifest.context or max(new) >= manifest.vocab_size:
            return []
        self._slots.make_room(0, self._fed, len(ids) + most)
        logits = self._slots.feed(0, self._fed, new)
        self._fed += len(new)
        if self._fed < len(ids):
            return []

        mark, chance, guesses = self._slots.mark(0, self._fed), 1.0, list[int]()
        while len(guesses) < most and chance >= least_chance:
            if guesses:
                logits = self._slots.feed(0, self._fed + len(guesses) - 1, guesses[-1:])
            guesses.append(int(logits[: self._vocab_size].argmax()))
            chance /= float(np.exp(logits - logits.max()).sum())
        if mark:
            self._slots.restore(0, mark)
        self._first_guess = guesses[0] if guesses else None
        return guesses
