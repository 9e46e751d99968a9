"""Texts through an encoder, in packed steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.steps import packed_texts
from edgellm.progress import progress

Floats = NDArray[np.float32]
# From a step's inputs, the head's outputs at `logit_indices`, and every token's hidden state.
Run = Callable[[dict[str, NDArray[np.int64]]], tuple[Floats, Floats]]

_T = TypeVar("_T")
_BATCH_TOKENS = 512  # more would only push the activations out of the cache


@dataclass(frozen=True, slots=True)
class Item:
    ids: NDArray[np.integer]
    types: NDArray[np.integer]
    logit_indices: Sequence[int] = (0,)


def run_items(
    run: Run, encoding: Encoding, items: Sequence[Item]
) -> Iterator[tuple[int, Floats, Floats]]:
    """Each item's index, head outputs and hidden states, in no set order."""
    with progress("Encoding", len(items), "text", delay=1) as bar:
        for batch in _batches([len(item.ids) for item in items]):
            packed = [items[index] for index in batch]
            inputs = packed_texts([item.ids.tolist() for item in packed], encoding.padding_id)
            starts = np.cumsum([0, *(len(item.ids) for item in packed)])
            indices = [np.add(item.logit_indices, starts[at]) for at, item in enumerate(packed)]
            inputs["wanted"] = np.concatenate(indices).astype(np.int64)
            if encoding.types > 1:  # a tokenizer may give types to a model that has only one
                inputs["types"] = np.concatenate([item.types for item in packed]).astype(np.int64)
            outputs, hidden = run(inputs)
            outputs_of = np.split(outputs, np.cumsum(list(map(len, indices))))[:-1]
            yield from zip(batch, outputs_of, np.split(hidden, starts[1:-1]), strict=True)
            bar.update(len(batch))


def grouped(items: Iterable[_T], size_of: Callable[[_T], int], size: int) -> Iterator[list[_T]]:
    """In order. A group ends with the item that brings it to `size`."""
    group, total = list[_T](), 0
    for item in items:
        group.append(item)
        total += size_of(item)
        if total >= size:
            yield group
            group, total = [], 0
    if group:
        yield group


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """The longest first, so that the first step shows whether memory will do."""
    batch, tokens = list[int](), 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch and tokens + lengths[index] > _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch
