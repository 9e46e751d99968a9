"""Turning tokens into text that can be shown at once and never has to be taken back."""

import re
from collections.abc import Callable, Sequence
from itertools import islice

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 16  # enough to reach back to the start of a character
_CHARACTER_TOKENS = 4  # the most that spell one character
# In transformers' order, since one removal can make way for the next.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BE_SPACED = re.compile(r" [ 'nvr]{0,15}\Z")


class Detokenizer:
    """Decodes each token after the ones before it, which decide its leading space."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        # A lone space decodes to nothing too, so a token is tried twice to see if it is hidden.
        shown = list(islice((t for t in reversed(before) if decode([t, t])), _CONTEXT_TOKENS))
        tails = (shown[:count][::-1] for count in range(1, len(shown) + 1))
        self._context = next((t for t in tails if decode(t) and _INCOMPLETE not in decode(t)), [])
        self._shown = decode(self._context)  # of the context's text
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._new_text()
        if text and not text.endswith(_INCOMPLETE):
            self._advance(self._pending)
            return text
        # What is pending is decoded again for each token, so it must stay short.
        if not self._decode([token, token]):
            self._pending.pop()
        elif len(self._pending) > _CONTEXT_TOKENS:
            self._advance(self._pending[-_CHARACTER_TOKENS:])
            self._shown = self._shown.removesuffix(_INCOMPLETE)
            return text.removesuffix(_INCOMPLETE)
        return ""

    def flush(self) -> str:
        """What is held back, less a last character that was cut short."""
        return self._new_text().rstrip(_INCOMPLETE)

    def _advance(self, context: list[int]) -> None:
        self._context, self._shown, self._pending = context, self._decode(context), []

    def _new_text(self) -> str:
        shown, whole = self._shown, self._decode(self._context + self._pending)
        # With byte fallback, one bad byte spoils its whole run, shown characters included.
        return whole[len(shown) :] if whole.startswith(shown) else self._decode(self._pending)


class SpaceCleaner:
    """A tokenizer's `clean_up_tokenization_spaces`: no space before punctuation or a clitic."""

    def __init__(self) -> None:
        self._held = ""

    def push(self, piece: str, *, last: bool = False) -> str:
        text = self._held + piece
        undecided = None if last else _MAY_BE_SPACED.search(text)
        cut = undecided.start() if undecided else len(text)
        text, self._held = text[:cut], text[cut:]
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text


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
