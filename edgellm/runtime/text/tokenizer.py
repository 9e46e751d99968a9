"""Text as token ids, and back."""

from functools import cached_property
from threading import Lock
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Encoding, Tokenizer

from edgellm.devices import host
from edgellm.errors import EdgellmError, NoRoom, TooLong

MOST_CHARACTERS = 1 << 23  # in a prompt, whatever the context
_SHORT_TEXT = 1024  # characters
_PIECE = 8192  # characters
_MAX_CHARACTER_BYTES = 4
_MEMORY_PER_BYTE = 200  # what the tokenizer takes for prose
_T = TypeVar("_T")
_tokenizing = Lock()  # so long texts take that memory one at a time


class TextTokenizer:
    def __init__(self, definition: bytes, context: int) -> None:
        """`definition` is the content of tokenizer.json."""
        self._context = context
        self.tokenizer = Tokenizer.from_buffer(definition)
        added = self.tokenizer.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in added.items() if token.special}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._tokenized(text, add_special_tokens, offsets=False).ids

    def encode_with_offsets(self, text: str) -> Encoding:
        return self._tokenized(text, add_special_tokens=False, offsets=True)

    def _tokenized(self, text: str, add_special_tokens: bool, offsets: bool) -> Encoding:
        check_utf8(text)
        if len(text) <= _SHORT_TEXT:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        with _tokenizing:
            needed, available = len(text.encode()) * _MEMORY_PER_BYTE, host.available_memory()
            if needed > available:
                raise NoRoom(
                    f"Tokenizing {len(text):,} characters needs about {needed:,} bytes of memory, "
                    f"and {available:,} are available. Shorten the text or free some memory."
                )
            # Unlike `encode`, the calls for batches let other threads run.
            encode = self.tokenizer.encode_batch if offsets else self.tokenizer.encode_batch_fast
            return encode([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    @property
    def definition(self) -> str:
        return self.tokenizer.to_str()

    def has_tokens_of(self, other: bytes | None) -> bool:
        """Whether another tokenizer.json gives each token the same id, added tokens aside."""
        vocabulary = self.tokenizer.get_vocab(with_added_tokens=False)
        return other is not None and vocabulary == Tokenizer.from_buffer(other).get_vocab(False)

    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a raw prompt."""
        prompt, plain = self.encode("a"), self.encode("a", add_special_tokens=False)
        return prompt[: prompt.index(plain[0])] if plain else []

    def check_characters(self, text: str) -> None:
        """Refuse, without tokenizing it, text that even the longest tokens could not fit."""
        if len(text) > MOST_CHARACTERS:
            raise TooLong(
                f"The prompt has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. "
                "Shorten it."
            )
        if len(text) > self._context and len(text) > self._context * self._longest_token:
            raise self._too_long(text)

    def check_fits(self, text: str) -> None:
        """Refuse a prompt that is well past the context, having read only what would fill it."""
        self.check_characters(text)
        if len(text) <= _PIECE or len(text) * _MAX_CHARACTER_BYTES <= self._context:
            return
        check_utf8(text)
        tokens = 0
        for start in range(0, len(text), _PIECE):
            piece = self.encode(text[start : start + _PIECE], add_special_tokens=False)
            # A cut may break one token into its characters, and change those beside it.
            tokens += len(piece) - min(len(piece), 2 * self._longest_token)
            if tokens > self._context:
                raise self._too_long(text)

    def _too_long(self, text: str) -> TooLong:
        return TooLong(
            f"{len(text):,} characters do not fit the model's context of {self._context:,} tokens. "
            "Shorten the prompt."
        )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))


def required(tokenizer: _T | None) -> _T:
    if tokenizer is None:
        raise EdgellmError(
            "This bundle has no tokenizer, so it takes only token ids. Export it from a "
            "checkpoint that has tokenizer.json."
        )
    return tokenizer


def check_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise EdgellmError(
            f"The text is not valid UTF-8 at character {error.start}. Convert it to UTF-8."
        ) from error


def checked_ids(ids: ArrayLike, vocab_size: int, context: int, after: int = 0) -> list[int]:
    try:
        tokens = np.asarray(ids)
    except ValueError:  # lists of unequal lengths
        tokens = np.empty(0)
    if tokens.ndim != 1 or tokens.size == 0 or tokens.dtype.kind not in "iu":
        raise EdgellmError("Token ids must be a flat list of one or more integers.")
    if (end := after + len(tokens)) > context:
        raise TooLong(
            f"{end:,} tokens do not fit the model's context of {context:,}. Shorten the prompt."
        )
    listed = tokens.tolist()  # quicker than NumPy for decode's one token
    if min(listed) < 0 or max(listed) >= vocab_size:
        raise EdgellmError(f"Token ids must be from 0 to {vocab_size - 1}.")
    return listed
