"""Snapshots of earlier sequences, for prompts that start in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import Manifest
from edgellm.bundle.state import KvState, state_bytes
from edgellm.runtime.cache.state import Snapshot

_MAX_PREFIXES = 64  # each is compared with every prompt
_MIN_TOKENS = 8  # fewer are as quick to feed again


def can_rewind(manifest: Manifest, length: int, written: int) -> bool:
    """Whether state that has taken `written` tokens still holds all that `length` needs."""
    step = manifest.step_tokens
    # A ring buffer has a step's entries more than its window.
    return length == written or all(
        isinstance(spec, KvState)
        and (not spec.window or spec.entries(written, step) == written or written - length <= step)
        for spec in manifest.state
    )


@dataclass(frozen=True, eq=False)
class Prefix:
    ids: NDArray[np.int64]
    snapshot: Snapshot
    written: int  # past the ids, if a draft token was rejected or the sequence went back


@dataclass(frozen=True)
class Match:
    snapshot: Snapshot | None  # at the most tokens that any prefix can give
    written: int
    shared: int  # the most tokens in common with any prefix, which may not rewind that far


class PrefixCache:
    """The least recently used go first."""

    def __init__(self, manifest: Manifest, budget: int) -> None:
        self._manifest = manifest
        self.budget = budget
        self._kept: list[Prefix] = []

    @property
    def nbytes(self) -> int:
        return sum(prefix.snapshot.nbytes for prefix in list(self._kept))

    def clear(self) -> None:
        self._kept = []

    def find(self, ids: Sequence[int]) -> Match:
        tokens = np.array(ids, np.int64)
        best = None
        length = shared = 0
        for prefix in self._kept:
            common = _common_length(prefix.ids, tokens)
            shared = max(shared, common)
            if common > max(length, _MIN_TOKENS - 1) and self._gives(prefix, common):
                best, length = prefix, common
        if not best:
            return Match(None, 0, shared)
        self._kept.remove(best)
        self._kept.append(best)
        return Match(replace(best.snapshot, length=length), best.written, shared)

    def make_room(self, ids: Sequence[int], written: int) -> bool:
        """Whether these tokens are worth a snapshot. If so, the budget now has room for it."""
        manifest = self._manifest
        tokens = np.array(ids, np.int64)
        needed = state_bytes(manifest.state, len(ids), manifest.step_tokens)
        if len(ids) < _MIN_TOKENS or needed > self.budget:
            return False
        if (found := self.find(ids).snapshot) and found.length == len(ids):
            return False
        self._kept = [
            old
            for old in self._kept
            if _common_length(old.ids, tokens) < len(old.ids)
            or not can_rewind(manifest, len(old.ids), written)
        ]
        while len(self._kept) >= _MAX_PREFIXES or self.nbytes + needed > self.budget:
            self._kept.pop(0)
        return True

    def add(self, ids: Sequence[int], snapshot: Snapshot, written: int) -> None:
        self._kept.append(Prefix(np.array(ids, np.int64), snapshot, written))

    def _gives(self, prefix: Prefix, length: int) -> bool:
        return length == len(prefix.ids) or can_rewind(self._manifest, length, prefix.written)


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
