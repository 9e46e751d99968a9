"""From one reply's logits to its tokens: the logits processors, then the sampler."""

from dataclasses import dataclass

import numpy as np

from edgellm.errors import EdgellmError
from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.constraints import Constraint
from edgellm.runtime.sampling.logits_processors import LogitsProcessor, logits_processors, processed
from edgellm.runtime.sampling.request import Request
from edgellm.runtime.sampling.sampler import Sampler, log_softmax


@dataclass(frozen=True)
class Token:
    """Log-probabilities are the model's, before any temperature, penalty or constraint."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest first
    completes: bool = False  # a constraint allows nothing after it


class TokenSelector:
    def __init__(self, request: Request, constraint: Constraint | None = None) -> None:
        self.ids = list(request.prompt)
        self.prompt_tokens = len(request.prompt)
        self.done = False
        self._request = request
        self._constraint = constraint
        self._sampler = Sampler(request.params, request.params.seed)
        self._processors: list[LogitsProcessor] | None = None  # a queued reply needs no tables yet

    @property
    def left(self) -> int:
        return self.prompt_tokens + self._request.params.max_tokens - len(self.ids)

    def choose(self, logits: Logits) -> Token:
        constraint = self._constraint
        if self._processors is None:
            self._processors = [constraint.masked] if constraint else []
            self._processors += logits_processors(self._request, len(logits))
        scores = processed(self._processors, self.ids, logits)
        if scores is not logits and scores.max() == -np.inf:
            raise EdgellmError(
                f"Every token{' that the constraint allows' if constraint else ''} is ruled out by "
                "min_tokens, or by the checkpoint's no_repeat_ngram_size, suppress_tokens or "
                "bad_words_ids. Lower min_tokens, or "
                f"{'loosen the constraint' if constraint else 'lower max_tokens'}."
            )
        token = self._sampler.sample(scores)
        completes = constraint is not None and constraint.accept(token)
        self.ids.append(token)
        self.done = completes or not self.left or token in self._request.checkpoint.stop_ids
        if (count := self._request.params.logprobs) is None:
            return Token(token, completes=completes)
        logprobs = log_softmax(logits)
        best = np.argpartition(-logprobs, min(count, len(logits) - 1))[:count].tolist()
        alternatives = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: -pair[1])
        return Token(token, float(logprobs[token]), tuple(alternatives), completes)
