"""From sampled tokens to a reply's text."""

from collections.abc import Callable, Generator, Iterator
from typing import Literal

from edgellm.runtime.sampling.request import Request
from edgellm.runtime.sampling.selector import Token
from edgellm.runtime.scheduling.job import Job
from edgellm.runtime.text.detokenizer import Detokenizer, SpaceCleaner, StopStrings

# Gives the reply's tokens and any stop token, and reports each step's prefill to a callback.
Tokens = Callable[[Callable[[int], object]], Generator[Token, None, None]]


class _Cancelled(Exception):
    pass


class Generation(Iterator[str]):
    """A reply, as text pieces. `tokens`, `ids` and `finish_reason` fill in as it is read."""

    def __init__(
        self, request: Request, tokens: Tokens, detokenizer: Detokenizer, job: Job | None = None
    ) -> None:
        self.prompt_ids = request.input_ids
        self.tokens: list[Token] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.on_prefill: Callable[[int], object] | None = None  # gets each step's token count
        self.cancelled: Callable[[], bool] = bool  # asked often, even in the queue; true ends it
        self._start: Tokens | None = tokens
        self._source: Generator[Token, None, None] | None = None
        self._request = request
        self._detokenizer = detokenizer
        self._job = job
        self._stops = StopStrings(request.params.stop)
        # With a constraint, the text must stay as the constraint saw it.
        cleans = request.checkpoint.clean_up_tokenization_spaces and not request.params.constraints
        self._cleaner = SpaceCleaner() if cleans else None

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def runs_alone(self) -> bool:
        """Whether its state is outside the model's slots."""
        return self._job is None

    @property
    def reused_tokens(self) -> int:
        """The prompt's tokens that came from an earlier sequence's state."""
        return self._job.reused if self._job else 0

    def __next__(self) -> str:
        if self._start:
            # It holds no reference to this reply, so that dropping the reply frees its slot.
            self._source, self._start = self._start(_watcher(self.on_prefill, self.cancelled)), None
        try:
            while self._source:
                if piece := self._advance(self._source):
                    return piece
        except _Cancelled:
            self.close()
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def close(self) -> None:
        """End the reply here, and give its state back."""
        source, self._source, self._start = self._source, None, None
        if source:
            source.close()

    def _advance(self, source: Iterator[Token]) -> str:
        left = self._request.params.max_tokens - len(self.tokens)
        token = next(source, None) if left else None
        if token is None:
            return self._finish("length")
        if token.id in self._request.checkpoint.stop_ids:
            forced = left == 1 and self._request.checkpoint.forced_eos_token_id is not None
            return self._finish("length" if forced else "stop")
        self.tokens.append(token)
        piece = self._shown(self._detokenizer.push(token.id))
        if self._stops.stopped:
            self.finish_reason = "stop"
            self.close()
        elif token.completes:
            piece += self._finish("stop")
        return piece

    def _shown(self, text: str, *, last: bool = False) -> str:
        return self._stops.push(self._cleaner.push(text, last=last) if self._cleaner else text)

    def _finish(self, reason: Literal["stop", "length"]) -> str:
        rest = self._shown(self._detokenizer.flush(), last=True) + self._stops.flush()
        self.finish_reason = "stop" if self._stops.stopped else reason
        self.close()
        return rest


def _watcher(
    on_prefill: Callable[[int], object] | None, cancelled: Callable[[], bool]
) -> Callable[[int], None]:
    def on_step(tokens: int) -> None:
        if cancelled():
            raise _Cancelled
        if tokens and on_prefill:
            on_prefill(tokens)

    return on_step
