"""A long text's tokens, a window at a time, equal to those of tokenizing it whole.

Tokenizing takes about 160 bytes for each character, and a model reads only a few hundred tokens.
A tokenizer's model sees one word at a time, so a word's tokens are final once more words follow.
"""

import re
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, models

from edgellm.errors import TooLong

# A row for each token, with these columns. Offsets are in characters of the whole text.
Rows = NDArray[np.int32]
ID, START, END, STARTS_WORD = range(4)
NO_ROWS: Rows = np.empty((0, 4), np.int32)

LONGEST_WORD = 100_000  # characters, where all of it is needed to know its tokens
FIRST_WINDOW, _WINDOW = 4096, 16384  # characters
_MARGIN = 16  # tokens before a window's end, which what follows may change
_LEAD_IN = 4  # tokens read again, since the start of a text is tokenized differently
_GAP_EDGE = 256  # characters kept at each end of a gap; WordPiece gives up on a word at 100
_WORD_MARGIN = 320  # tokens, as `_MARGIN` but inside a word
_TRIAL_ENDS = 32  # more than the characters in a Unigram token

_SPACE_BETWEEN_WORDS, _NOT_SPACE = re.compile(r"(?<=\S) (?=\S)"), re.compile(r"\S")


def rows_of(encoding: Encoding) -> Rows:
    rows = np.empty((len(encoding), 4), np.int32)
    if len(rows):
        rows[:, ID], rows[:, START : END + 1] = encoding.ids, encoding.offsets
        rows[:, STARTS_WORD] = np.diff(np.array(encoding.word_ids), prepend=-1) != 0
    return rows


class Scanner:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        # An added token that is cut short is read as up to one token for each of its bytes.
        self._margin = _MARGIN + max((len(token.content.encode()) for token in added), default=0)
        self._splits_any_word = isinstance(tokenizer.model, models.BPE | models.Unigram)
        self._one_window = threading.Lock()  # so that memory does not grow with the threads

    def first(self, text: str, count: int) -> Rows:
        """The first `count` tokens, or all if there are fewer."""
        found = NO_ROWS
        for rows in self.scan(text):
            found = np.concatenate([found, rows[: count - len(found)]])
            if len(found) == count:
                break
        return found

    def last(self, text: str, count: int) -> Rows:
        """The last `count` tokens, or all if there are fewer."""
        size = FIRST_WINDOW
        while size < len(text):
            at = len(text) - size
            if space := _SPACE_BETWEEN_WORDS.search(text, at, at + _WINDOW):
                found = self._last_from(text, space.start(), count, self._margin)
                if len(found) == count:
                    return found
            size *= 4
        return self._last_from(text, 0, count, 0)

    def _last_from(self, text: str, start: int, count: int, doubtful: int) -> Rows:
        """Of the words that start after the first `doubtful` tokens."""
        found = NO_ROWS
        for rows in self.scan(text, start):
            if not len(found):
                rows, doubtful = rows[doubtful:], max(doubtful - len(rows), 0)
                rows = rows[rows[:, STARTS_WORD].cumsum() > 0]
            found = np.concatenate([found, rows])[-count:]
        return found

    def scan(self, text: str, start: int = 0) -> Iterator[Rows]:
        """All the tokens, in parts. Nothing is read before it is asked for."""
        window, size, yielded = "", FIRST_WINDOW, 0  # `yielded` counts the window's tokens
        origin = np.array([start])  # where the window's characters, and its end, are in the text
        while True:
            end = min(origin[-1] + size, len(text))
            window += text[origin[-1] : end]
            origin = np.concatenate([origin[:-1], np.arange(origin[-1], end + 1)])
            rows = self._rows(window)
            if end == len(text):
                yield _mapped(rows[yielded:], origin)
                return
            ready = settled = self._in_whole_words(rows, window)
            if len(rows) - settled > _WORD_MARGIN and self._ends_alike(rows, window, text, end):
                ready = len(rows) - _WORD_MARGIN
            if ready > yielded:
                yield _mapped(rows[yielded:ready], origin)
                yielded = ready

            short, kept = _shortened(window, rows[max(settled - _LEAD_IN, 0) :], settled > _LEAD_IN)
            if len(short) < len(window):
                again, pending = self._rows(short), _mapped(rows[settled:], origin)
                lead_in = len(again) - len(pending)
                if lead_in >= 0 and np.array_equal(_mapped(again[lead_in:], origin[kept]), pending):
                    window, origin, yielded = short, origin[kept], yielded - settled + lead_in
            if len(window) > LONGEST_WORD:
                raise TooLong(
                    f"A text runs for over {LONGEST_WORD:,} characters, from character "
                    f"{origin[0]:,}, with no break between words. Split or shorten it."
                )
            size = max(min(2 * size, _WINDOW), len(window) // 2)

    def _rows(self, window: str) -> Rows:
        with self._one_window:  # `encode` would hold the GIL, and `encode_batch` does not
            return rows_of(self._tokenizer.encode_batch([window], add_special_tokens=False)[0])

    def _in_whole_words(self, rows: Rows, window: str) -> int:
        """How many of the tokens are in words that no further text can change."""
        if len(rows) <= self._margin:
            return 0
        # An added token may swallow any amount of the space before it.
        horizon = len(window[: rows[-self._margin, START]].rstrip())
        starts = np.flatnonzero(rows[:, STARTS_WORD] & (rows[:, START] < horizon))
        return int(starts[-1]) if len(starts) else 0

    def _ends_alike(self, rows: Rows, window: str, text: str, end: int) -> bool:
        """Whether an unfinished word's earlier tokens stay the same wherever it ends.

        They nearly always do. In a run of one character, Unigram's depend on the run's length.
        """
        if not self._splits_any_word or len(window) < _WINDOW:
            return False
        first, last = rows[[-_WORD_MARGIN, -_MARGIN], START]
        trials = [window[first : last - less] for less in range(_TRIAL_ENDS)]
        after = found.start() if (found := _NOT_SPACE.search(text, end)) else len(text)
        trials.append(window[first:] + text[after : after + self._margin])
        with self._one_window:
            tokenized = self._tokenizer.encode_batch_fast(trials, add_special_tokens=False)
        return len({tuple(trial.ids[: _WORD_MARGIN // 2]) for trial in tokenized}) == 1


def _mapped(rows: Rows, origin: NDArray[np.int64]) -> Rows:
    rows, starts, ends = rows.copy(), rows[:, START], rows[:, END]
    rows[:, START] = origin[starts]
    rows[:, END] = np.where(ends > starts, origin[ends - 1] + 1, origin[ends])
    return rows


def _shortened(window: str, rows: Rows, drop_start: bool) -> tuple[str, NDArray[np.bool_]]:
    """The characters that should be enough to give these tokens, and a mask of them and the end.

    A gap between tokens' offsets is space, characters that normalize to nothing, or an unknown
    word. One of each character in its middle is as good as all of them.
    """
    codes = np.frombuffer(window.encode("utf-32-le"), "<u4")
    first = rows[0, START] if drop_start else 0
    kept = np.arange(len(window) + 1) >= first
    edges = np.unique([first, *rows[:, START : END + 1].ravel(), len(window)])
    for gap in np.flatnonzero(np.diff(edges) > 2 * _GAP_EDGE):
        start, end = edges[gap] + _GAP_EDGE, edges[gap + 1] - _GAP_EDGE
        kept[start:end] = False
        kept[start + np.unique(codes[start:end], return_index=True)[1]] = True
    return codes[kept[:-1]].tobytes().decode("utf-32-le"), kept
