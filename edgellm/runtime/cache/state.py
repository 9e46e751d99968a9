"""What every engine's state has in common: its interface, its snapshots and its growth."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import Manifest
from edgellm.bundle.state import KvState, state_bytes
from edgellm.devices import host
from edgellm.errors import NoRoom

_LEAST_GROWTH = 256

Inputs = dict[str, Any]  # arrays, or tensors that the runtime already holds


@dataclass(frozen=True, eq=False)
class Source:
    """The keys and values that an encoder left for each layer of its decoder."""

    length: int
    tensors: Inputs = field(repr=False)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of a sequence at one length. It never changes, and can be restored many times."""

    length: int
    manifest: Manifest = field(repr=False)
    tensors: dict[str, NDArray[Any]] = field(repr=False)
    source: Source | None = None

    @classmethod
    def taken(cls, manifest: Manifest, length: int, copy: Callable[[], Inputs]) -> "Snapshot":
        needed = state_bytes(manifest.state, length, manifest.step_tokens)
        if needed > (available := host.available_memory()):
            raise NoRoom(
                f"A snapshot of {length:,} tokens needs {needed:,} bytes, and {available:,} are "
                "available. Drop earlier snapshots or free some memory."
            )
        return cls(length, manifest, copy())

    def cut(self, length: int) -> "Snapshot":
        """Its first tokens. The caller knows that the state can go back so far."""
        steps = self.manifest.step_tokens
        kv = {
            s.name: s.entries(length, steps) for s in self.manifest.state if isinstance(s, KvState)
        }
        tensors = {n: t[:, : kv[n]] if n in kv else t for n, t in self.tensors.items()}
        return replace(self, length=length, tensors=tensors)

    def fits(self, manifest: Manifest) -> bool:
        return (self.manifest.files, self.manifest.state) == (manifest.files, manifest.state)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class SequenceState(Protocol):
    def make_room(self, slot: int, length: int, tokens: int) -> None: ...

    def run(
        self,
        inputs: Inputs,
        positions: NDArray[np.int64],
        logits: NDArray[np.float32],
        taps: list[str],
    ) -> list[Any]: ...

    def snapshot(self, slot: int, length: int) -> Snapshot: ...

    def restore(self, slot: int, snapshot: Snapshot) -> None: ...


def check_room(tokens: int, needed: int, available: int) -> None:
    if needed > available:
        raise NoRoom(
            f"{tokens:,} tokens need {needed:,} more bytes of memory, and {available:,} are "
            "available. Shorten the prompt or free some memory."
        )


def capacity_for(tokens: int, context: int) -> int:
    """Room for at most a quarter more, once past the first few steps."""
    growth = max(_LEAST_GROWTH, 1 << max(tokens.bit_length() - 3, 0))
    return min(context, -(-tokens // growth) * growth)


def padded(content: NDArray[Any] | None, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """One slot. Zeros fill the rest: attention may read every cell, and no mask can hide a NaN."""
    whole = np.zeros((1, *shape), dtype)
    if content is not None:
        whole[0][tuple(map(slice, content.shape))] = content
    return whole
