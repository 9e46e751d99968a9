"""Holding a reply to a JSON Schema, a regular expression or a grammar, through llguidance."""

import json
from typing import Any

import numpy as np

from edgellm.errors import EdgellmError, summary
from edgellm.runtime.engine import Logits

KINDS = ("json_schema", "regex", "grammar")


class Vocabulary:
    """Each token's bytes. Working them out takes up to a second."""

    def __init__(self, tokenizer: str, size: int, stop_ids: tuple[int, ...]) -> None:
        import llguidance  # which a plain reply need not wait for

        self.size, self.stop_ids = size, [token for token in stop_ids if token < size]
        try:
            self.tokenizer = llguidance.LLTokenizer(tokenizer, eos_token=self.stop_ids or None)
        except ValueError as error:
            raise EdgellmError(
                "Constraints and the server's logprobs need a tokenizer that works on bytes, and "
                f"this model's does not: {summary(error)}"
            ) from error

    def bytes_of(self, token: int) -> bytes:
        # A model's head may have rows that no token has.
        return self.tokenizer.decode_bytes([token]) if token < self.tokenizer.vocab_size else b""

    def spelling(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")


class Constraint:
    def __init__(self, vocabulary: Vocabulary, kind: str, definition: Any) -> None:
        import llguidance

        self._vocabulary, self._kind = vocabulary, kind
        try:
            if kind == "json_schema":
                # With free white space, a small model may write nothing else.
                grammar = llguidance.LLMatcher.grammar_from_json_schema(
                    definition if isinstance(definition, str) else json.dumps(definition),
                    {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                )
            else:
                grammar = llguidance.grammar_from(
                    "regex" if kind == "regex" else "grammar", definition
                )
        except Exception as error:  # its parser of GBNF raises the base class
            raise self._unusable(error) from error
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(
            vocabulary.tokenizer, grammar, log_level=0, limits=limits
        )
        self._allow()

    def masked(self, scores: Logits) -> Logits:
        return np.where(self._allowed, scores, np.float32(-np.inf))

    def take(self, token: int) -> bool:
        """Whether the text is now whole, and nothing may follow."""
        # A checkpoint may force a first or last token, which is no part of the text.
        if not self._allowed[token] or token in self._vocabulary.stop_ids:
            return False
        self._matcher.consume_token(token)
        self._allow()
        return self._matcher.is_stopped()

    def _allow(self) -> None:
        matcher, vocabulary = self._matcher, self._vocabulary
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise self._unusable(ValueError(matcher.get_error()))
        self._allowed = np.unpackbits(bits, count=vocabulary.size, bitorder="little").view(bool)
        self._allowed[vocabulary.tokenizer.eos_tokens] = False
        self._allowed[vocabulary.stop_ids] = matcher.is_accepting()

    def _unusable(self, error: Exception) -> EdgellmError:
        return EdgellmError(f"The {self._kind} cannot be used: {summary(error)}")
