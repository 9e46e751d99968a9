"""Biases, penalties and bans, with the results of transformers' logits processors.

Each keeps a summary of the sequence, so a token costs the same however long the reply is.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.options import Rules

_Ids = tuple[int, ...]
_LARGEST_GROWTH = 1e30  # of a stop token's score, which must stay finite in float32


class LogitsProcessor:
    """For one sequence. `append` tells it of each token that follows the prompt."""

    def __init__(
        self,
        rules: Rules,
        prompt: list[int],
        vocab_size: int,
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        self._rules, self._vocab_size = rules, vocab_size
        settings, sampling = rules.settings, rules.settings.sampling
        self._ids = list(prompt)
        self._counted: set[int] = set()
        self._stop_ids = self._known(settings.stop_ids)

        biases = dict(settings.sequence_bias)
        stops = {(token,) for token in settings.stop_ids}
        biases |= {word: -np.inf for word in settings.bad_words_ids if word not in stops}
        biases |= {(token,): -np.inf for token in settings.suppress_tokens}
        if size := settings.encoder_no_repeat_ngram_size:
            biases |= dict.fromkeys(_ngrams(rules.source, size), -np.inf)
        # By the tokens that must come before.
        self._biases: dict[_Ids, dict[int, float]] = {}
        for ids, bias in biases.items():
            if ids[-1] < vocab_size:
                self._biases.setdefault(ids[:-1], {})[ids[-1]] = bias
        always = self._biases.pop((), {})
        self._prefix_lengths = {len(prefix) for prefix in self._biases}

        self._offsets: Logits | None = None
        counts = sampling.frequency_penalty or sampling.presence_penalty
        if always or logit_bias or counts or settings.no_repeat_ngram_size == 1:
            self._offsets = np.zeros(vocab_size, np.float32)
            for added in (always, logit_bias or {}):
                self._offsets[list(added)] += np.array(list(added.values()), np.float32)

        self._source_penalty = _Penalty(1 / settings.encoder_repetition_penalty, vocab_size)
        self._source_penalty.cover(rules.source)
        self._penalty = _Penalty(sampling.repetition_penalty, vocab_size)
        self._penalty.cover(prompt)
        self._followers: dict[_Ids, _Ids] = {}
        for ngram in _ngrams(prompt, settings.no_repeat_ngram_size):
            self._ban_repeat(ngram)

    def append(self, token: int) -> None:
        settings = self._rules.settings
        self._ids.append(token)
        self._penalty.cover([token])
        if self._offsets is not None:
            presence = settings.sampling.presence_penalty * (token not in self._counted)
            self._offsets[token] -= settings.sampling.frequency_penalty + presence
            self._counted.add(token)
        if 0 < (size := settings.no_repeat_ngram_size) <= len(self._ids):
            self._ban_repeat(self._last(size))

    def fork(self) -> "LogitsProcessor":
        """A copy that can go on with other tokens."""
        other = copy.copy(self)
        for name in ("_ids", "_counted", "_offsets", "_followers"):
            setattr(other, name, copy.copy(getattr(self, name)))
        other._penalty = copy.deepcopy(self._penalty)
        return other

    def __call__(self, logits: Logits) -> Logits:
        """The next token's scores: `logits` itself, where nothing applies."""
        if (forced := self._forced()) is not None and forced < len(logits):
            scores = np.full_like(logits, -np.inf)
            scores[forced] = 0
            return scores
        scores = logits if self._offsets is None else logits + self._offsets
        prefixes = {self._last(length) for length in self._prefix_lengths}
        biases = [self._biases[prefix] for prefix in prefixes if prefix in self._biases]
        banned, growth = self._banned(), self._stop_growth()
        penalties = [p for p in (self._source_penalty, self._penalty) if p.factor != 1]
        if scores is logits and (biases or penalties or banned or growth):
            scores = logits.copy()
        for added in biases:
            scores[list(added)] += np.array(list(added.values()), np.float32)
        for penalty in penalties:
            penalty.apply(scores)
        if banned:
            scores[banned] = -np.inf
        if growth:
            stops = [token for token in self._stop_ids if scores[token] > -np.inf]
            scores[stops] += np.abs(scores[stops]) * growth
        return scores

    @property
    def _written(self) -> int:
        return len(self._ids) - self._rules.prompt_tokens

    def _forced(self) -> int | None:
        settings = self._rules.settings
        if self._written == self._rules.new_tokens - 1 and settings.forced_eos_token_id is not None:
            return settings.forced_eos_token_id
        return settings.forced_bos_token_id if len(self._ids) == 1 else None

    def _banned(self) -> list[int]:
        settings, prompt_tokens = self._rules.settings, self._rules.prompt_tokens
        least = settings.min_new_tokens
        least = settings.min_length - prompt_tokens if least is None else least
        banned = list(self._stop_ids) if self._written < least else []
        first_free = int(prompt_tokens == 1 and settings.forced_bos_token_id is not None)
        if self._written == first_free:
            banned += self._known(settings.begin_suppress_tokens)
        if settings.no_repeat_ngram_size > 1:
            banned += self._followers.get(self._last(settings.no_repeat_ngram_size - 1), ())
        return banned

    def _stop_growth(self) -> float:
        start, factor = self._rules.settings.exponential_decay_length_penalty or (0, 1.0)
        if factor == 1 or self._written <= start:
            return 0
        with np.errstate(over="ignore"):
            return min(float(np.float64(factor) ** (self._written - start)), _LARGEST_GROWTH) - 1

    def _ban_repeat(self, ngram: _Ids) -> None:
        prefix, token = ngram[:-1], ngram[-1]
        if not prefix:
            assert self._offsets is not None
            self._offsets[token] = -np.inf
        elif token not in (followers := self._followers.get(prefix, ())):
            self._followers[prefix] = (*followers, token)

    def _last(self, count: int) -> _Ids:
        return tuple(self._ids[-count:])

    def _known(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token < self._vocab_size]


class _Penalty:
    """Divides the covered tokens' positive scores by a factor, and multiplies the negative."""

    def __init__(self, factor: float, vocab_size: int) -> None:
        self.factor, size = factor, 0 if factor == 1 else vocab_size
        self._factors = np.ones(size, np.float32)
        self._scratch = np.empty(size, np.float32)  # a new one would fault its pages in each time

    def cover(self, tokens: Sequence[int]) -> None:
        if self.factor != 1:
            self._factors[list(tokens)] = self.factor

    def apply(self, scores: Logits) -> None:
        np.multiply(scores, self._factors, out=self._scratch)
        scores /= self._factors
        # Choosing by sign takes several times as long.
        (np.minimum if self.factor > 1 else np.maximum)(scores, self._scratch, out=scores)


def _ngrams(ids: Sequence[int], size: int) -> Iterable[_Ids]:
    return (tuple(ids[at : at + size]) for at in range(len(ids) - size + 1 if size else 0))
