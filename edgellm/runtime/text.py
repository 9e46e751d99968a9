"""Text as token ids, and back."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Encoding, Tokenizer, normalizers

from edgellm.errors import EdgellmError, TooLong
from edgellm.runtime.chats import Chats, Message

_CUT_MARGIN = 32  # cutting a word changes its tokens


class Text:
    def __init__(
        self, tokenizer: bytes, template: bytes | None, variables: dict[str, str], context: int
    ) -> None:
        self._context, self._chats = context, Chats(self, template, variables)
        self._tokenizer = Tokenizer.from_buffer(tokenizer)
        self._variants: dict[tuple[object, ...], Tokenizer] = {}
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in added.items() if token.special}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._check(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_with_offsets(self, text: str) -> Encoding:
        self._check(text)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def encode_chat(
        self, messages: Iterable[Message], tools: Sequence[Message] | None = None
    ) -> list[int]:
        return self._chats.encode(messages, tools)

    def encode_all(
        self, texts: Sequence[str | tuple[str, str]], cut_to: int | None, lower_case: bool
    ) -> list[Encoding]:
        sides = {side for text in texts if isinstance(text, tuple) for side in text}
        for text in (*sides, *(text for text in texts if isinstance(text, str))):
            self._check(text)
        if cut_to and sides:
            # The tokenizer would pair every part that it cuts from one side with each of the other.
            head = {side: self._head(side, cut_to + _CUT_MARGIN) for side in sides}
            texts = [(head[t[0]], head[t[1]]) if isinstance(t, tuple) else t for t in texts]
        tokenizer = self._variant(cut_to, 0, "longest_first", lower_case)
        return tokenizer.encode_batch(list(texts))

    def _head(self, text: str, tokens: int) -> str:
        if len(text) <= tokens:
            return text
        beyond = self._tokenizer.encode(text, add_special_tokens=False).token_to_chars(tokens)
        return text[: beyond[0]] if beyond else text

    def windows(self, question: str, context: str, length: int) -> list[Encoding]:
        """The question beside each stretch of the context. The stretches overlap."""
        self._check(context)
        if (asked := len(self.encode(question))) > length // 2:
            raise EdgellmError(f"The question has {asked:,} tokens. Keep it to {length // 2:,}.")
        first = self._variant(length, length // 4, "only_second", False).encode(question, context)
        return [first, *first.overflowing]

    def _variant(self, length: int | None, overlap: int, cut: str, lower_case: bool) -> Tokenizer:
        """A copy with these settings, since threads share the tokenizer."""
        if not length and not lower_case:
            return self._tokenizer
        if (key := (length, overlap, cut, lower_case)) not in self._variants:
            own = Tokenizer.from_str(self.definition)
            if length:
                own.enable_truncation(length, stride=overlap, strategy=cut)
            if lower_case:
                stages = filter(None, [normalizers.Lowercase(), own.normalizer])
                own.normalizer = normalizers.Sequence(list(stages))
            self._variants[key] = own
        return self._variants[key]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    @property
    def definition(self) -> str:
        return self._tokenizer.to_str()

    def has_tokens_of(self, other: bytes | None) -> bool:
        """Whether another tokenizer.json gives each token the same id, added tokens aside."""
        own = self._tokenizer.get_vocab(with_added_tokens=False)
        return other is not None and own == Tokenizer.from_buffer(other).get_vocab(False)

    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a raw prompt."""
        prompt, plain = self.encode("a"), self.encode("a", add_special_tokens=False)
        return prompt[: prompt.index(plain[0])] if plain else []

    def check_fits(self, text: str) -> None:
        """Refuse, without tokenizing it, text that even the longest tokens could not fit."""
        context = self._context
        if len(text) > context and len(text) > context * self._longest_token:
            raise TooLong(
                f"{len(text):,} characters do not fit the model's context of {context:,} tokens. "
                "Shorten the prompt."
            )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @staticmethod
    def _check(text: str) -> None:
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
    listed = tokens.tolist()  # quicker than NumPy for decode's one token
    if min(listed) < 0 or max(listed) >= vocab_size:
        raise EdgellmError(f"Token ids must be from 0 to {vocab_size - 1}.")
    if (end := after + len(tokens)) > context:
        raise TooLong(
            f"{end:,} tokens do not fit the model's context of {context:,}. Shorten the prompt."
        )
    return listed
