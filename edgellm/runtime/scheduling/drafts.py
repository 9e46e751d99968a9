"""Drafting a reply's next tokens for speculative decoding, so that one step can verify several.

A draft token is accepted only where the model samples the same, so it never changes the reply.
"""

from typing import Protocol

import numpy as np

from edgellm.runtime.engine import Engine
from edgellm.runtime.slots import Slots

_NGRAM = 3
_MAX_MATCH = 12
_LEARNING_RATE = 0.1  # how far one outcome moves a hit rate
_INITIAL_HIT_RATES = (0, 0, 0, 0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.9, 0.93)
_CATCH_UP_TOKENS = 256
_MAX_BACKOFF = 64


class Drafter(Protocol):
    def propose(self, ids: list[int], limit: int, min_probability: float) -> list[int]:
        """Up to `limit` tokens to follow `ids`, which only grows between calls.

        They end where the probability that all are right falls below `min_probability`.
        """


class Lookup:
    """Prompt lookup: copies what followed the same n-gram earlier in the sequence.

    Every draft token is scored, proposed or not, so learning when to hold back costs no step.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._rates = list(_INITIAL_HIT_RATES)  # by the length of the match
        self._seen = self._source = self._matched = 0

    def propose(self, ids: list[int], limit: int, min_probability: float) -> list[int]:
        if not self._seen:
            self._seen = len(ids) - 1
            keys = zip(*(ids[shift : self._seen] for shift in range(_NGRAM)), strict=False)
            self._followers = {key: at for at, key in enumerate(keys, _NGRAM)}
        for end in range(self._seen + 1, len(ids) + 1):
            self._take(ids, end)
        self._seen = len(ids)
        probability = 1.0
        count = 0
        while count < limit:
            probability *= self._rates[min(self._matched + count, _MAX_MATCH)]
            if probability < min_probability:
                break
            count += 1
        period = len(ids) - self._source
        return [ids[self._source + ahead % period] for ahead in range(count)]

    def _take(self, ids: list[int], end: int) -> None:
        key = tuple(ids[max(end - _NGRAM, 0) : end])
        if matched := min(self._matched, _MAX_MATCH):
            hit = ids[self._source] == ids[end - 1]
            self._rates[matched] += _LEARNING_RATE * (hit - self._rates[matched])
            self._source += 1
            self._matched = (matched + 1) * hit
        if not self._matched and key in self._followers:
            self._source = self._followers[key]
            self._matched = _NGRAM
            while self._matched < min(self._source, _MAX_MATCH) and (
                ids[self._source - 1 - self._matched] == ids[end - 1 - self._matched]
            ):
                self._matched += 1
        self._followers[key] = end


class DraftModel:
    """A smaller model's likeliest tokens, wherever the lookup has none."""

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._slots = Slots(engine, 1)
        self._lookup = Lookup()
        self._manifest = engine.manifest
        self._vocab_size = vocab_size
        self._fed = self._pause = self._backoff = 0
        self._first_draft: int | None = None

    def propose(self, ids: list[int], limit: int, min_probability: float) -> list[int]:
        if len(ids) == self._fed:  # the step that was to verify the last draft never ran
            return []
        if self._first_draft is not None:  # each miss in a row makes it pause for longer
            missed = ids[self._fed] != self._first_draft
            self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF) if missed else 0
            self._pause = self._backoff // 2
            self._first_draft = None
        self._pause -= 1
        if (copied := self._lookup.propose(ids, limit, min_probability)) or self._pause >= 0:
            return copied
        # A long prompt is read a part at a time, so that it stalls no other reply.
        new = ids[self._fed : self._fed + _CATCH_UP_TOKENS]
        if len(ids) + limit > self._manifest.context or max(new) >= self._manifest.vocab_size:
            return []
        self._slots.make_room(0, self._fed, len(ids) + limit)
        logits = self._slots.feed(0, self._fed, new)
        self._fed += len(new)
        if self._fed < len(ids):
            return []

        self._slots.checkpoint(0, self._fed)
        probability = 1.0
        draft: list[int] = []
        while len(draft) < limit and probability >= min_probability:
            if draft:
                logits = self._slots.feed(0, self._fed + len(draft) - 1, draft[-1:])
            draft.append(int(logits[: self._vocab_size].argmax()))
            probability /= float(np.exp(logits - logits.max()).sum())
        self._slots.roll_back(0)
        self._first_draft = draft[0] if draft else None
        return draft
