"""Snapshots of earlier sequences, which a prompt that starts in the same way goes on from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgellm.bundle.manifest import Manifest
from edgellm.bundle.state import KvState, state_bytes
from edgellm.runtime.cache.state import Snapshot
from edgellm.runtime.engine import Ids

_MOST_PREFIXES = 64  # each is compared with every prompt
_FEWEST_TOKENS = 8  # fewer are as quick to feed again


def rewinds(manifest: Manifest, length: int, written: int) -> bool:
    """Whether state that has taken `written` tokens still holds all that `length` needs."""
    step = manifest.step_tokens
    # A ring has a step's cells more than its window.
    return length == written or all(
        isinstance(spec, KvState)
        and (not spec.window or spec.entries(written, step) == written or written - length <= step)
        for spec in manifest.state
    )


@dataclass(frozen=True, eq=False)
class Prefix:
    ids: Ids
    snapshot: Snapshot
    written: int  # past the ids, if a guess was rejected or the sequence went back


@dataclass(frozen=True)
class Match:
    prefix: Prefix | None
    length: int  # the tokens that `prefix` can give
    shared: int  # the most tokens in common with any prefix, which may not rewind that far


class Prefixes:
    """The least recently used go first."""

    def __init__(self, manifest: Manifest, budget: int) -> None:
        self._manifest, self.budget = manifest, budget
        self._kept: list[Prefix] = []

    @property
    def nbytes(self) -> int:
        return sum(prefix.snapshot.nbytes for prefix in list(self._kept))

    def clear(self) -> None:
        self._kept = []

    def find(self, ids: Sequence[int]) -> Match:
        tokens, best, length, shared = np.array(ids, np.int64), None, 0, 0
        for prefix in self._kept:
            common = _common(prefix.ids, tokens)
            shared = max(shared, common)
            if common > max(length, _FEWEST_TOKENS - 1) and self._gives(prefix, common):
                best, length = prefix, common
        if best:
            self._kept.remove(best)
            self._kept.append(best)
        return Match(best, length, shared)

    def make_room(self, ids: Sequence[int], written: int) -> bool:
        """Whether these tokens are worth a snapshot. If so, the budget now has room for it."""
        manifest, tokens = self._manifest, np.array(ids, np.int64)
        needed = state_bytes(manifest.state, len(ids), manifest.step_tokens)
        if len(ids) < _FEWEST_TOKENS or needed > self.budget or self.find(ids).length == len(ids):
            return False
        self._kept = [
            old
            for old in self._kept
            if _common(old.ids, tokens) < len(old.ids)
            or not rewinds(manifest, len(old.ids), written)
        ]
        while len(self._kept) >= _MOST_PREFIXES or self.nbytes + needed > self.budget:
            self._kept.pop(0)
        return True

    def add(self, ids: Sequence[int], snapshot: Snapshot, written: int) -> None:
        self._kept.append(Prefix(np.array(ids, np.int64), snapshot, written))

    def _gives(self, prefix: Prefix, length: int) -> bool:
        return length == len(prefix.ids) or rewinds(self._manifest, length, prefix.written)


def _common(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
