"""Keeping the special tokens that a message spells as plain text.

Each spelling wears a mask through the chat template, and loses it when it is tokenized.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokenizers import Encoding, Tokenizer

if TYPE_CHECKING:
    from edgellm.runtime.text.tokenizer import Text

_BLIND = "¤"  # in no special token, and no normalizer removes it
_TRIE_DEPTH = 32  # further in, a pattern's nesting would cost more than it saves


class SpecialTokenMask:
    def __init__(self, text: "Text") -> None:
        self._text = text
        self._mask = f"Q{secrets.token_hex(7)}Q"  # its ends join no neighbour in a new spelling
        self._literals: dict[bool, Tokenizer] = {}

    def put_on(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{self._mask}", value)
        if isinstance(value, Mapping):
            return {self.put_on(key): self.put_on(item) for key, item in value.items()}
        return list(map(self.put_on, value)) if isinstance(value, list | tuple) else value

    def taken_off(self, prompt: str) -> str:
        return prompt.replace(self._mask, "")

    def encode(self, prompt: str) -> list[int]:
        if self._mask not in prompt:
            return self._text.encode(prompt, add_special_tokens=False)
        return [token for token, _, _ in self.encode_with_offsets(prompt)]

    def encode_with_offsets(self, prompt: str) -> list[tuple[int, int, int]]:
        """Each token, and where it starts and ends in the prompt without its masks."""
        *masked, rest = prompt.split(self._mask)
        # As long as the plain prompt, but only the template's special tokens are left in it.
        blinded = "".join(part[:-1] + _BLIND for part in masked if part) + rest
        plain, special = self.taken_off(prompt), self._text.special
        found = _spans(self._text.encode_with_offsets(blinded))
        tokens: list[tuple[int, int, int]] = []
        start = first = 0  # of the text and the tokens since the last special one
        for index, (token, begin, end) in enumerate([*found, (-1, len(plain), 0)]):
            if token >= 0 and token not in special:
                continue
            if plain[start:begin] == blinded[start:begin]:
                tokens += found[first:index]
            else:
                tokens += _spans(self._as_text(plain[start:begin], at_start=start == 0), start)
            tokens.append((token, begin, end))
            start, first = end, index + 1
        return tokens[:-1]

    def _as_text(self, part: str, *, at_start: bool) -> Encoding:
        if at_start not in self._literals:
            definition = self._text.definition
            if not at_start:  # some tokenizers put a space before a whole text, and only there
                definition = definition.replace(
                    '"prepend_scheme":"first"', '"prepend_scheme":"never"'
                )
            tokenizer = Tokenizer.from_str(definition)
            tokenizer.encode_special_tokens = True
            self._literals[at_start] = tokenizer
        # Unlike `encode`, this lets other threads run.
        return self._literals[at_start].encode_batch([part], add_special_tokens=False)[0]

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        """Matches the first character of each spelling, even of one that lies inside another."""
        branches = _branches(self._text.special.values())
        return re.compile("|".join(f"{c}(?={_any_of(rest)})" for c, rest in branches) or "(?!)")


def _spans(encoding: Encoding, shift: int = 0) -> list[tuple[int, int, int]]:
    pairs = zip(encoding.ids, encoding.offsets, strict=True)
    return [(token, begin + shift, end + shift) for token, (begin, end) in pairs]


def _any_of(words: list[str], depth: int = 0) -> str:
    """A pattern that is a trie, since a tokenizer may have thousands of special tokens."""
    if "" in words:
        return ""
    if len(words) == 1 or depth == _TRIE_DEPTH:
        return f"(?:{'|'.join(map(re.escape, words))})"
    return f"(?:{'|'.join(c + _any_of(rest, depth + 1) for c, rest in _branches(words))})"


def _branches(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(words), key=lambda word: word[0])
    return [(re.escape(first), [word[1:] for word in group]) for first, group in groups]
