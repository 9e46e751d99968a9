"""From one reply's logits to its tokens, under all that the caller asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.constraints import Constraint
from edgellm.runtime.sampling.logits_processors import LogitsProcessor
from edgellm.runtime.sampling.options import Rules
from edgellm.runtime.sampling.sampler import Sampler, log_softmax

MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class Token:
    """Log-probabilities are the model's own, before any temperature, penalty or constraint."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest first
    completes: bool = False  # a constraint allows nothing after it


@dataclass(frozen=True)
class Extras:
    """The options that a checkpoint has no defaults for, and that beam search does not take."""

    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def check(self, vocab_size: int) -> None:
        whole_number("logprobs", self.logprobs or 0, 0, MOST_ALTERNATIVES)
        if not isinstance(self.logit_bias, Mapping):
            raise EdgellmError("logit_bias must map token ids to numbers.")
        for token in self.logit_bias:
            whole_number("A token id in logit_bias", token, 0, vocab_size - 1)
        if not all(isinstance(b, Real) and abs(float(b)) <= 100 for b in self.logit_bias.values()):
            raise EdgellmError("logit_bias takes numbers from -100 to 100.")


class TokenSelector:
    def __init__(
        self,
        prompt: list[int],
        rules: Rules,
        seed: int | None,
        extras: Extras,
        constraint: Constraint | None,
    ) -> None:
        self.ids, self.prompt_tokens = list(prompt), len(prompt)
        self.done = False
        self._rules, self._extras, self._constraint = rules, extras, constraint
        self._sampler = Sampler(rules.settings.sampling, seed)
        self._processor: LogitsProcessor | None = None  # a reply in a queue needs no tables yet

    @property
    def left(self) -> int:
        return self.prompt_tokens + self._rules.new_tokens - len(self.ids)

    def choose(self, logits: Logits) -> Token:
        processor, constraint = self._processor, self._constraint
        if processor is None:
            processor = LogitsProcessor(self._rules, self.ids, len(logits), self._extras.logit_bias)
            self._processor = processor
        scores = processor(constraint.masked(logits) if constraint else logits)
        if (constraint or scores is not logits) and scores.max() == -np.inf:
            raise _no_token_left(constrained=constraint is not None)
        token = self._sampler.sample(scores)
        completes = constraint is not None and constraint.take(token)
        self.ids.append(token)
        processor.append(token)
        self.done = completes or not self.left or token in self._rules.settings.stop_ids
        if (count := self._extras.logprobs) is None:
            return Token(token, completes=completes)
        logprobs = log_softmax(logits)
        best = np.argpartition(-logprobs, min(count, len(logits) - 1))[:count].tolist()
        alternatives = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: -pair[1])
        return Token(token, float(logprobs[token]), tuple(alternatives), completes)


def _no_token_left(*, constrained: bool) -> EdgellmError:
    return EdgellmError(
        f"Every token{' that the constraint allows' * constrained} is ruled out by min_tokens, or "
        "by the checkpoint's no_repeat_ngram_size, suppress_tokens or bad_words_ids. Lower "
        f"min_tokens, or {'loosen the constraint' if constrained else 'lower max_tokens'}."
    )
