"""What a back end fills in for the cache: allocating, copying and releasing its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from edgellm.bundle.manifest import Manifest, Provider
from edgellm.bundle.state import RecurrentState, StateSpec
from edgellm.devices.detection import available_memory
from edgellm.runtime.cache.state import Array, Buffer, Inputs

T = TypeVar("T")


class StepIO(NamedTuple):
    inputs: Inputs
    source: dict[str, Buffer]  # an encoder's outputs
    positions: Array
    logits: Array  # to be filled
    taps: list[str]  # further outputs to return


class Buffers(ABC):
    """State tensors, with the slot as their first axis, and the graph that runs on them."""

    # Whether they span the whole context from the start, and cost memory only where written.
    # Otherwise there is one slot, which grows by copying.
    is_reserved = False

    def __init__(self, manifest: Manifest, provider: Provider, slots: int = 1) -> None:
        self.manifest = manifest
        self.provider: Provider = provider
        self.tensors: dict[str, Buffer] = {}
        self.capacities = [0] * slots  # in tokens
        self.backups: dict[int, dict[str, Buffer]] = {}  # of each slot's recurrent tensors

    @abstractmethod
    def allocate(self, content: Array) -> Buffer: ...

    @abstractmethod
    def read(self, buffer: Buffer) -> Array:
        """The array may be the buffer's own memory, so copy what is to be kept."""

    @abstractmethod
    def write(self, buffer: Buffer, content: Array) -> None:
        """Put `content` at the start of each axis of a slot, in place. The rest may be zeroed."""

    @abstractmethod
    def copy(self, source: Buffer, target: Buffer) -> None:
        """In place, between buffers of one shape."""

    @abstractmethod
    def run(self, step: StepIO) -> list[Array]: ...

    def release(self, slot: int) -> None:
        """Make a slot fit for another sequence, and give back what memory can be."""
        for spec in self.manifest.state if self.tensors else ():
            if isinstance(spec, RecurrentState):
                self.write(self.tensors[spec.name], no_content(spec))

    def buffer(self, name: str, slot: int) -> Buffer:
        return self.tensors[name]

    def shape(self, spec: StateSpec, tokens: int) -> tuple[int, ...]:
        """Of one slot that holds so many tokens."""
        return spec.shape(spec.entries(tokens, self.manifest.step_tokens))

    def in_use(self, spec: StateSpec, slot: int, length: int) -> Array:
        whole = self.read(self.buffer(spec.name, slot))[0]
        return whole[corner(self.shape(spec, length))].copy()

    def available_bytes(self, needed: int) -> int:
        return available_memory(self.provider)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """On the thread that may use these buffers."""
        return function(*arguments)


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def no_content(spec: StateSpec) -> Array:
    return np.empty((0,) * len(spec.shape(0)), spec.dtype)


def padded(content: Array, shape: Sequence[int]) -> Array:
    """One slot. Zeros fill the rest: attention may read every entry, and no mask can hide a NaN."""
    whole = np.zeros((1, *shape), content.dtype)
    whole[0][corner(content.shape)] = content
    return whole
