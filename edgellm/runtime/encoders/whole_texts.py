"""An encoder's texts and pairs as tokens, cut to its length."""

from collections.abc import Sequence

from tokenizers import Encoding, Tokenizer, normalizers

from edgellm.errors import EdgellmError
from edgellm.runtime.text import Text, check_utf8

_CUT_MARGIN = 32  # cutting a word changes its tokens


class EncoderTokenizer:
    def __init__(self, text: Text) -> None:
        self._text, self._tokenizer = text, text.tokenizer
        self._variants: dict[tuple[object, ...], Tokenizer] = {}

    def encode_all(
        self, texts: Sequence[str | tuple[str, str]], cut_to: int | None, lower_case: bool
    ) -> list[Encoding]:
        sides = {side for text in texts if isinstance(text, tuple) for side in text}
        for text in (*sides, *(text for text in texts if isinstance(text, str))):
            check_utf8(text)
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
        check_utf8(context)
        if (asked := len(self._text.encode(question))) > length // 2:
            raise EdgellmError(f"The question has {asked:,} tokens. Keep it to {length // 2:,}.")
        first = self._variant(length, length // 4, "only_second", False).encode(question, context)
        return [first, *first.overflowing]

    def _variant(self, length: int | None, overlap: int, cut: str, lower_case: bool) -> Tokenizer:
        """A copy with these settings, since threads share the tokenizer."""
        if not length and not lower_case:
            return self._tokenizer
        if (key := (length, overlap, cut, lower_case)) not in self._variants:
            own = Tokenizer.from_str(self._text.definition)
            if length:
                own.enable_truncation(length, stride=overlap, strategy=cut)
            if lower_case:
                stages = filter(None, [normalizers.Lowercase(), own.normalizer])
                own.normalizer = normalizers.Sequence(list(stages))
            self._variants[key] = own
        return self._variants[key]
