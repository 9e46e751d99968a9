"""The state that a sequence keeps, described so that the runtime need not know the family."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from edgellm.bundle.formats import KV_GROUP_SIZE
from edgellm.bundle.records import Record, Size

KvPrecision = Literal["fp32", "fp16", "int8"]
KvDtype = Literal["float32", "float16", "int8"]
KV_DTYPES: dict[KvPrecision, KvDtype] = {"fp32": "float32", "fp16": "float16", "int8": "int8"}


class KvState(Record, frozen=True, tag="kv", tag_field="kind"):
    """Keys or values of one layer. With a window it is a ring buffer; without, it grows."""

    name: str
    dtype: KvDtype
    heads: Size
    head_size: Size
    window: Size | None
    stride: Size = 1  # tokens to an entry, in a compressed cache

    def shape(self, entries: int) -> tuple[int, ...]:
        return self.heads, entries, self.entry_size

    def entries(self, tokens: int, step_tokens: int) -> int:
        """Cache entries in use after `tokens` tokens, fed at most `step_tokens` at a time."""
        entries = -(-tokens // self.stride)
        # A step writes before it reads, so a ring buffer also holds all but its first token.
        return min(entries, self.window + step_tokens - 1) if self.window else entries

    @property
    def entry_size(self) -> int:
        """Values for one head of one token. In int8, each group adds its exponent."""
        exponents = -(-self.head_size // KV_GROUP_SIZE) if self.dtype == "int8" else 0
        return self.head_size + exponents


class RecurrentState(Record, frozen=True, tag="recurrent", tag_field="kind"):
    """A tensor of fixed size, which every token rewrites."""

    name: str
    sizes: Annotated[tuple[Size, ...], Meta(min_length=1, max_length=4)]
    dtype: Literal["float32"] = "float32"

    def shape(self, entries: int) -> tuple[int, ...]:
        return self.sizes

    def entries(self, tokens: int, step_tokens: int) -> int:
        return min(tokens, 1)


StateSpec = KvState | RecurrentState


def state_bytes(state: Iterable[StateSpec], tokens: int, step_tokens: int) -> int:
    """What one sequence of this length keeps."""
    return sum(
        math.prod(spec.shape(entries)) * {"float32": 4, "float16": 2, "int8": 1}[spec.dtype]
        for spec in state
        if (entries := spec.entries(tokens, step_tokens))
    )
