"""From one reply's logits to its tokens, under all that the caller asked for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.constraints import Constraint
from edgellm.runtime.engine import Logits
from edgellm.runtime.rules import Rules
from edgellm.runtime.sampling import Sampler, log_softmax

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
    frequency_penalty: float = 0
    presence_penalty: float = 0

    def check(self, vocab_size: int) -> None:
        whole_number("logprobs", self.logprobs or 0, 0, MOST_ALTERNATIVES)
        if not isinstance(self.logit_bias, Mapping):
            raise EdgellmError("logit_bias must map token ids to numbers.")
        for token in self.logit_bias:
            whole_number("A token id in logit_bias", token, 0, vocab_size - 1)
        for name, values, most in (
            ("logit_bias", self.logit_bias.values(), 100),
            ("frequency_penalty", [self.frequency_penalty], 2),
            ("presence_penalty", [self.presence_penalty], 2),
        ):
            if not all(isinstance(value, Real) and abs(float(value)) <= most for value in values):
                raise EdgellmError(f"{name} takes numbers from -{most} to {most}.")


class Chooser:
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
        self._sampler = Sampler(rules.settings.sampling, seed, prompt)
        self._counts = Counter[int]()

    @property
    def left(self) -> int:
        return self.prompt_tokens + self._rules.new_tokens - len(self.ids)

    def choose(self, logits: Logits) -> Token:
        scores, constraint = self._shifted(logits), self._constraint
        scores = self._rules.applied(self.ids, constraint.masked(scores) if constraint else scores)
        if constraint and scores.max() == -np.inf:
            raise EdgellmError(
                "The constraint allows only tokens that min_tokens or the checkpoint's "
                "no_repeat_ngram_size rules out. Lower min_tokens, or loosen the constraint."
            )
        token = self._sampler.sample(scores)
        completes = constraint is not None and constraint.take(token)
        self.ids.append(token)
        self._counts[token] += 1
        self.done = completes or not self.left or token in self._rules.settings.stop_ids
        if (count := self._extras.logprobs) is None:
            return Token(token, completes=completes)
        logprobs = log_softmax(logits)
        best = np.argpartition(-logprobs, min(count, len(logits) - 1))[:count].tolist()
        alternatives = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: -pair[1])
        return Token(token, float(logprobs[token]), tuple(alternatives), completes)

    def _shifted(self, logits: Logits) -> Logits:
        extras = self._extras
        if not (extras.logit_bias or extras.frequency_penalty or extras.presence_penalty):
            return logits
        scores, counts = logits.copy(), np.array([*self._counts.values()])
        scores[[*extras.logit_bias]] += np.array([*extras.logit_bias.values()])
        scores[[*self._counts]] -= counts * extras.frequency_penalty + extras.presence_penalty
        return scores
