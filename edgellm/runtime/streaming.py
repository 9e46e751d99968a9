"""Turning tokens into text that can be shown at once and never has to be taken back."""

from collections.abc import Callable, Sequence
from itertools import islice

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 16  # enough to reach back to the start of a character


class Detokenizer:
    """Decodes each token after the ones before it, which decide its leading space."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        # A lone space decodes to nothing too, so a token is tried twice to see if it is hidden.
        shown = list(islice((t for t in reversed(before) if decode([t, t])), _CONTEXT_TOKENS))
        tails = (shown[:count][::-1] for count in range(1, len(shown) + 1))
        self._context = next((t for t in tails if decode(t) and _INCOMPLETE not in decode(t)), [])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._new_text(self._pending)
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """What is held back, less a last character that was cut short."""
        return self._new_text(self._pending).rstrip(_INCOMPLETE)

    def _new_text(self, tokens: list[int]) -> str:
        shown, whole = self._decode(self._context), self._decode(self._context + tokens)
        # With byte fallback, one bad byte spoils its whole run, shown characters included.
        return whole[len(shown) :] if whole.startswith(shown) else self._decode(tokens)


class StopStrings:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        text = self._held + piece
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(len(text))
        safe = next((i for i in starts if any(s.startswith(text[i:]) for s in self._stops)), None)
        self._held = "" if safe is None else text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
