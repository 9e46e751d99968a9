"""Until its callers have moved."""

from edgellm.runtime.slots import Chunk, Slots

__all__ = ["Chunk", "Slots"]
