"""An encoder's step, laid out in the same way for the runtime and for Torch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def packed_texts(
    texts: Sequence[Sequence[int]], padding_id: int | None = None
) -> dict[str, NDArray[np.int64]]:
    """With a `padding_id`, positions count on from it, and pass over tokens of that id."""
    sizes = np.array([len(text) for text in texts], np.int64)
    ids = np.concatenate(texts).astype(np.int64)
    slots = np.arange(len(texts)).repeat(sizes)
    starts, spans = (sizes.cumsum() - sizes)[slots], sizes[slots]
    positions = np.arange(len(ids)) - starts
    if padding_id is not None:
        real = ids != padding_id
        counts = real.cumsum()
        positions = (counts - (counts - real)[starts]) * real + padding_id
    inputs = {"ids": ids, "slots": slots, "positions": positions, "lengths": spans}
    return inputs | {"starts": starts, "spans": spans, "types": np.zeros_like(ids)}
