"""A sequence's state outside its cache: snapshots, an encoder's output, and how much may grow."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from edgellm.bundle.manifest import Manifest
from edgellm.errors import NoRoom

_MIN_GROWTH = 256

Array = NDArray[Any]
Inputs = dict[str, Array]  # on the host, by their names in the graph
Buffer = Any  # a tensor that a back end holds, in a type of its runtime's


@dataclass(frozen=True, eq=False)
class Source:
    """The keys and values that an encoder left for each layer of its decoder."""

    length: int
    tensors: dict[str, Buffer] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of a sequence at one length. It never changes, and can be restored many times."""

    length: int
    manifest: Manifest = field(repr=False)
    tensors: dict[str, Array] = field(repr=False)
    source: Source | None = None

    def fits(self, manifest: Manifest) -> bool:
        return (self.manifest.files, self.manifest.state) == (manifest.files, manifest.state)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def check_room(tokens: int, needed: int, available: int) -> None:
    if needed > available:
        raise NoRoom(
            f"{tokens:,} tokens need {needed:,} more bytes of memory, and {available:,} are "
            "available. Shorten the prompt or free some memory."
        )


def capacity_for(tokens: int, context: int) -> int:
    """Room for at most a quarter more, once past the first few steps."""
    growth = max(_MIN_GROWTH, 1 << max(tokens.bit_length() - 3, 0))
    return min(context, -(-tokens // growth) * growth)
