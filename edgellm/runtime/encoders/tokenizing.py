"""An encoder's texts and pairs as tokens, truncated as the tokenizers library does it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from edgellm.errors import EdgellmError, TooLong
from edgellm.runtime.encoders.batches import grouped
from edgellm.runtime.encoders.scanning import FIRST_WINDOW, ID, NO_ROWS, Rows, Scanner, rows_of
from edgellm.runtime.text.tokenizer import check_utf8

Input = str | tuple[str, str]

_GROUP_CHARACTERS = 1 << 15  # tokenized at once, on all cores
_MIN_CHARACTERS = 32  # that a text counts for, so that a group of empty ones ends too
_PLACEHOLDERS = (2**31 - 2, 2**31 - 1)  # ids that no vocabulary has


@dataclass(frozen=True)
class Tokens:
    rows: Rows  # only the column of ids, unless offsets were asked for
    types: NDArray[np.int8]
    text: range  # the tokens of the text, or of a pair's second text

    @property
    def ids(self) -> NDArray[np.int32]:
        return self.rows[:, ID]


@dataclass
class _Side:
    """A text's tokens: all of them, or more than can be kept, from the end that is kept."""

    rows: Rows
    counted: int = 0
    uncounted: Iterator[Rows] = field(default_factory=lambda: iter(()))

    def is_longer_than(self, other: "_Side") -> bool:
        """It counts no further than to the end of the shorter."""
        while True:
            behind = self if self.counted <= other.counted else other
            if (more := next(behind.uncounted, None)) is None:
                return behind is not self
            behind.counted += len(more)


class _Template:
    """Where a tokenizer puts its special tokens around one text or two, and their types."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        placeholders = [tokenizer.encode("", add_special_tokens=False) for _ in range(texts)]
        for index, placeholder in enumerate(placeholders):
            placeholder.pad(1, pad_id=_PLACEHOLDERS[index], pad_type_id=index)
        whole = tokenizer.post_process(placeholders[0], placeholders[1] if texts == 2 else None)
        self._pieces = [np.array([[token, 0, 0, 0]], np.int32) for token in whole.ids]
        self._indices = [whole.ids.index(token) for token in _PLACEHOLDERS[:texts]]
        self._types = np.array(whole.type_ids, np.int8)
        self._ids = [piece[:, :1] for piece in self._pieces]
        self.special_tokens = len(whole) - texts

    def filled(self, texts: Sequence[Rows]) -> Tokens:
        pieces = list(self._ids if texts[0].shape[1] == 1 else self._pieces)
        for place, rows in zip(self._indices, texts, strict=True):
            pieces[place] = rows
        sizes = list(map(len, pieces))
        start = sum(sizes[: self._indices[-1]])
        last = range(start, start + len(texts[-1]))
        return Tokens(np.concatenate(pieces), self._types.repeat(sizes), last)


class EncoderTokenizer:
    def __init__(
        self, tokenizer: Tokenizer, max_length: int, truncation_side: str, lower_case: bool
    ) -> None:
        self._tokenizer = _lower_casing(tokenizer) if lower_case else tokenizer
        self._max_length = max_length
        self._keeps_end = truncation_side == "left"
        self._scanner = Scanner(self._tokenizer)
        self._templates = {texts: _Template(self._tokenizer, texts) for texts in (1, 2)}

    def encode(
        self, texts: Iterable[Input], truncate: bool, offsets: bool = False
    ) -> Iterator[Tokens]:
        """It holds a few texts' tokens at a time, and reads no more of a long one than it needs."""
        number, sides = 0, dict[str, _Side]()
        items = ((text,) if isinstance(text, str) else text for text in texts)
        for group in grouped(items, _characters, _GROUP_CHARACTERS):
            sides = self._sides(group, sides, offsets)
            for item in group:
                number += 1
                yield self._fitted([sides[text] for text in item], truncate, number)

    def windows(self, question: str, context: str) -> Iterator[Tokens]:
        """The question beside each window of the context, with offsets. The windows overlap."""
        check_utf8(question)
        check_utf8(context)
        most = self._max_length // 2
        asked = self._scanner.first(question, most + 1)
        if len(asked) + self._templates[1].special_tokens > most:
            raise TooLong(f"The question has over {most:,} tokens. Shorten it.")
        template = self._templates[2]
        room = max(self._max_length - template.special_tokens - len(asked), 1)
        step = max(room - self._max_length // 4, 1)
        unread = NO_ROWS
        for rows in self._scanner.scan(context):
            unread = np.concatenate([unread, rows])
            while len(unread) > room:
                yield template.filled([asked, unread[:room]])
                unread = unread[step:]
        yield template.filled([asked, unread])

    def _sides(
        self, group: Iterable[tuple[str, ...]], before: dict[str, _Side], offsets: bool
    ) -> dict[str, _Side]:
        """By text, so that a query is tokenized once for all its passages."""
        sides, short = {}, []
        for text in dict.fromkeys(text for item in group for text in item):
            if text in before:
                sides[text] = before[text]
                continue
            check_utf8(text)
            if len(text) <= FIRST_WINDOW:
                short.append(text)
                continue
            take = self._scanner.last if self._keeps_end else self._scanner.first
            rows = take(text, self._max_length + 1)
            sides[text] = _Side(rows if offsets else rows[:, :1], 0, self._scanner.scan(text))
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        for text, encoding in zip(short, encode(short, add_special_tokens=False), strict=True):
            rows = rows_of(encoding) if offsets else np.array(encoding.ids, np.int32)[:, None]
            sides[text] = _Side(rows, len(rows))
        return sides

    def _fitted(self, sides: list[_Side], truncate: bool, number: int) -> Tokens:
        template, texts = self._templates[len(sides)], [side.rows for side in sides]
        total = sum(map(len, texts)) + template.special_tokens
        if not total:
            raise EdgellmError(f"Text {number} has no tokens. Give some text.")
        if total <= self._max_length:
            return template.filled(texts)
        if not truncate:
            whole = all(side.counted == len(side.rows) for side in sides)
            raise TooLong(
                f"Text {number} has {'' if whole else 'at least '}{total:,} tokens, and this model "
                f"takes {self._max_length:,}. Split it, or allow it to be cut with --truncate "
                "(truncate=True)."
            )
        room = max(self._max_length - template.special_tokens, 0)
        counts = _longest_first(*sides, room=room) if len(sides) == 2 else [room]
        pairs = zip(texts, counts, strict=True)
        kept = [rows[len(rows) - n :] if self._keeps_end else rows[:n] for rows, n in pairs]
        return template.filled(kept)


def _longest_first(first: _Side, second: _Side, *, room: int) -> list[int]:
    """How many tokens of each to keep. The shorter gets up to half, and the longer the rest."""
    shorter = min(len(first.rows), len(second.rows), room // 2)
    if shorter in (len(first.rows), len(second.rows)) or room % 2 == 0:
        first_is_longer = len(first.rows) > len(second.rows)
    else:
        first_is_longer = first is not second and first.is_longer_than(second)
    return [room - shorter, shorter] if first_is_longer else [shorter, room - shorter]


def _characters(item: tuple[str, ...]) -> int:
    return max(sum(map(len, item)), _MIN_CHARACTERS)


def _lower_casing(tokenizer: Tokenizer) -> Tokenizer:
    """A copy, since the original also serves `model.text`."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.encode_special_tokens = tokenizer.encode_special_tokens
    stages = filter(None, [normalizers.Lowercase(), copy.normalizer])
    copy.normalizer = normalizers.Sequence(list(stages))
    return copy
