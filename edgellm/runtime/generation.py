"""From chosen tokens to a reply's text."""

from collections.abc import Callable, Generator, Iterator
from typing import Literal

from edgellm.runtime.rules import Rules
from edgellm.runtime.streaming import Detokenizer, StopStrings

# Given a function to tell of each step of prefill, gives the reply's tokens and any stop token.
Tokens = Callable[[Callable[[int], object] | None], Generator[int, None, None]]


class Generation(Iterator[str]):
    """A reply, as text pieces. `ids` and `finish_reason` fill in as it is read."""

    def __init__(
        self, prompt_ids: list[int], tokens: Tokens, detokenizer: Detokenizer, rules: Rules
    ) -> None:
        self.prompt_ids = prompt_ids
        self.ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.on_prefill: Callable[[int], object] | None = None  # told of each step's tokens
        self._start: Tokens | None = tokens
        self._tokens: Generator[int, None, None] | None = None
        self._detokenizer, self._rules = detokenizer, rules
        self._stops = StopStrings(rules.settings.stop_strings)

    def __next__(self) -> str:
        if self._start:
            self._tokens, self._start = self._start(self.on_prefill), None
        try:
            while self._tokens:
                if piece := self._advance(self._tokens):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def close(self) -> None:
        """End the reply here, and give its state back."""
        tokens, self._tokens, self._start = self._tokens, None, None
        if tokens:
            tokens.close()

    def _advance(self, tokens: Iterator[int]) -> str:
        settings, left = self._rules.settings, self._rules.new_tokens - len(self.ids)
        token = next(tokens, None) if left else None
        if token is None:
            return self._finish("length")
        if token in settings.stop_ids:
            forced = left == 1 and settings.forced_eos_token_id is not None
            return self._finish("length" if forced else "stop")
        self.ids.append(token)
        piece = self._stops.push(self._detokenizer.push(token))
        if self._stops.stopped:
            self.finish_reason = "stop"
            self.close()
        return piece

    def _finish(self, reason: Literal["stop", "length"]) -> str:
        rest = self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        self.finish_reason = "stop" if self._stops.stopped else reason
        self.close()
        return rest
