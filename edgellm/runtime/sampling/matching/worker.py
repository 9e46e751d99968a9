"""The process that compiles constraints and masks tokens. It imports nothing of edgellm's.

llguidance recurses on the native stack, and its own limits miss grammars of a few bytes that take
minutes or gigabytes. So the system enforces our limits, by ending this process.
"""

import os
import pickle
import signal
import threading
from typing import Any

STACK_BYTES = 64 << 20
# With free white space, a small model may write nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Source = tuple[str, str]  # a constraint's kind and its text
Mask = tuple[bytes, bool, bool]  # a bit for each token; whether the text may end; whether it must


class _Matchers:
    def __init__(self, definition: str, stop_ids: list[int]) -> None:
        import llguidance  # which the parent, importing this module, need not wait for

        self.tokenizer = llguidance.LLTokenizer(definition, eos_token=stop_ids or None)
        self._matchers: dict[int, Any] = {}
        self._unstarted: int | None = None

    def advance(
        self, key: int, source: Source | None, tokens: list[int], dropped: list[int], seconds: float
    ) -> Mask | str | None:
        """The mask after `tokens`, or an error's text, or None if it needs the source."""
        signal.setitimer(signal.ITIMER_PROF, seconds)
        for old in dropped:
            self._matchers.pop(old, None)
        if not tokens:  # replies in the queue may be many, so only the newest keeps its matcher
            self._matchers.pop(self._unstarted or 0, None)
            self._unstarted = key
        elif key == self._unstarted:
            self._unstarted = None
        if source:
            try:
                self._matchers[key] = self._compiled(*source)
            except Exception as error:  # its parser of GBNF raises the base class
                return str(error)
        if (matcher := self._matchers.get(key)) is None:
            return None
        matcher.consume_tokens(tokens)
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            return self._matchers.pop(key).get_error()
        return bits, matcher.is_accepting(), matcher.is_stopped()

    def _compiled(self, kind: str, text: str) -> Any:
        import llguidance

        if kind == "json_schema":
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, _JSON_STYLE)
        else:
            grammar = llguidance.grammar_from("regex" if kind == "regex" else "grammar", text)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)


def _serve() -> None:
    # Anything that a library prints must stay out of the pipe.
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def reply(value: object) -> None:
        replies.write(pickle.dumps(value))
        replies.flush()

    try:
        matchers = _Matchers(*pickle.load(requests))
    except ValueError as error:
        return reply(str(error))
    reply(matchers.tokenizer.eos_tokens)
    while requests.peek(1):
        reply(matchers.advance(*pickle.load(requests)))


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
