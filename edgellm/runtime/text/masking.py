"""Keeping the special tokens that a message spells as plain text.

A random marker is put into each spelling before the chat template runs. That tells the spelling
from the template's own special tokens, and the marker is removed when the prompt is tokenized.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

from edgellm.runtime.text.tokenizer import TextTokenizer

_PLACEHOLDER = "¤"  # in no special token, and no normalizer removes it
_TRIE_DEPTH = 32  # further in, a pattern's nesting would cost more than it saves


class SpecialTokenMask:
    def __init__(self, text: TextTokenizer) -> None:
        self._text = text
        self._marker = f"Q{secrets.token_hex(7)}Q"  # no Q can complete another spelling
        self._literals: dict[bool, Tokenizer] = {}

    def masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{self._marker}", value)
        if isinstance(value, Mapping):
            return {self.masked(key): self.masked(item) for key, item in value.items()}
        return list(map(self.masked, value)) if isinstance(value, list | tuple) else value

    def unmasked(self, prompt: str) -> str:
        return prompt.replace(self._marker, "")

    def encode(self, prompt: str) -> list[int]:
        if self._marker not in prompt:
            return self._text.encode(prompt, add_special_tokens=False)
        *marked, rest = prompt.split(self._marker)
        # As long as the plain prompt, but only the template's special tokens are left in it.
        defused = "".join(part[:-1] + _PLACEHOLDER for part in marked if part) + rest
        plain = self.unmasked(prompt)
        encoding = self._text.encode_with_offsets(defused)
        found = encoding.ids
        spans = zip([*found, -1], [*encoding.offsets, (len(plain), 0)], strict=True)
        ids: list[int] = []
        start = first = 0  # of the text and the tokens since the last special one
        for index, (token, (begin, end)) in enumerate(spans):
            if token >= 0 and token not in self._text.special:
                continue
            if plain[start:begin] == defused[start:begin]:
                ids += found[first:index]
            else:
                ids += self._as_text(plain[start:begin], at_start=start == 0)
            ids.append(token)
            start, first = end, index + 1
        return ids[:-1]

    def _as_text(self, part: str, *, at_start: bool) -> list[int]:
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
        return self._literals[at_start].encode_batch([part], add_special_tokens=False)[0].ids

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        """Matches the first character of each spelling, even of one that lies inside another."""
        branches = _branches(self._text.special.values())
        return re.compile("|".join(f"{c}(?={_any_of(rest)})" for c, rest in branches) or "(?!)")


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
