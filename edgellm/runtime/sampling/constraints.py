"""Holding a reply to a JSON Schema, a regular expression or a grammar, through llguidance."""

import itertools
import json
import weakref
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np

from edgellm.errors import EdgellmError, summary
from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.matching.client import Matchers, unusable_tokenizer
from edgellm.runtime.sampling.matching.worker import Mask

MOST_CHARACTERS = 1 << 20
MOST_DEPTH = 100  # of JSON; llguidance's parser stops at 128
MOST_REFERENCES = 2000  # distinct targets of $ref, and so the longest chain of them
_TOO_DEEP = f"it nests deeper than the limit of {MOST_DEPTH} levels. Flatten it."

_keys = itertools.count(1)
# Models with the same tokens share a worker.
_shared = weakref.WeakValueDictionary[tuple[str, tuple[int, ...]], Matchers]()
_sharing = Lock()


class Vocabulary:
    """Each token's bytes. Working them out takes up to a second."""

    def __init__(self, tokenizer: str, size: int, stop_ids: tuple[int, ...]) -> None:
        self.size = size
        self.stop_ids = [token for token in stop_ids if token < size]
        self._definition = tokenizer
        with _sharing:
            key = tokenizer, tuple(self.stop_ids)
            self.matchers = _shared.setdefault(key, Matchers(tokenizer, self.stop_ids))

    @cached_property
    def tokenizer(self) -> Any:
        import llguidance  # which a plain reply need not wait for

        try:
            return llguidance.LLTokenizer(self._definition, eos_token=self.stop_ids or None)
        except ValueError as error:
            raise unusable_tokenizer(error) from error

    def bytes_of(self, token: int) -> bytes:
        # A model's head may have rows that no token has.
        return self.tokenizer.decode_bytes([token]) if token < self.tokenizer.vocab_size else b""

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")


class Constraint:
    def __init__(self, vocabulary: Vocabulary, kind: str, definition: Any) -> None:
        self._vocabulary = vocabulary
        self._kind = kind
        try:
            self._source = kind, _checked_text(kind, definition)
        except (ValueError, TypeError, RecursionError) as error:
            raise self._unusable(_TOO_DEEP if type(error) is RecursionError else error) from error
        self._key = next(_keys)
        self._tokens: list[int] = []
        weakref.finalize(self, vocabulary.matchers.dropped.append, self._key)
        self._allow(vocabulary.matchers.start(self._key, self._source))

    def masked(self, ids: list[int], scores: Logits) -> Logits:
        """A logits processor."""
        return np.where(self._allowed, scores, np.float32(-np.inf))

    def accept(self, token: int) -> bool:
        """Whether the text is now complete, and nothing may follow."""
        # A checkpoint may force a first or last token, which is no part of the text.
        if not self._allowed[token] or token in self._vocabulary.stop_ids:
            return False
        self._tokens.append(token)
        return self._allow(self._vocabulary.matchers.advance(self._key, self._source, self._tokens))

    def _allow(self, mask: Mask | str) -> bool:
        if isinstance(mask, str):
            raise self._unusable(mask)
        bits, accepting, stopped = mask
        vocabulary = self._vocabulary
        packed = np.frombuffer(bits, np.uint8)
        self._allowed = np.unpackbits(packed, count=vocabulary.size, bitorder="little").view(bool)
        self._allowed[vocabulary.matchers.eos_tokens] = False
        self._allowed[vocabulary.stop_ids] = accepting
        return stopped

    def _unusable(self, error: Exception | str) -> EdgellmError:
        return EdgellmError(f"The {self._kind} cannot be used: {summary(error)}")


def _checked_text(kind: str, text: Any) -> str:
    if kind == "json_schema" and not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False)
    if len(text) > MOST_CHARACTERS:
        raise ValueError(
            f"it has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it."
        )
    if kind == "json_schema":
        _check_depth(json.loads(text))
    return text


def _check_depth(schema: Any) -> None:
    level = [schema]
    references: set[str] = set()
    for _ in range(MOST_DEPTH + 1):
        objects = [node for node in level if isinstance(node, dict)]
        arrays = [node for node in level if isinstance(node, list)]
        if not objects and not arrays:
            break
        references.update(ref for node in objects if isinstance(ref := node.get("$ref"), str))
        level = list(itertools.chain(*(node.values() for node in objects), *arrays))
    else:
        raise ValueError(_TOO_DEEP)
    if len(references) > MOST_REFERENCES:
        raise ValueError(
            f"its $ref keywords have {len(references):,} targets, and the limit is "
            f"{MOST_REFERENCES:,}. Use fewer definitions."
        )
