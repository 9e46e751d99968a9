"""Biases, penalties and bans, with the results of transformers' logits processors."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.request import Request

# From the ids so far and the next token's scores, to new scores. It may change writable scores in
# place. Its ids only ever grow, and `copy.copy` forks it for a beam.
LogitsProcessor = Callable[[list[int], Logits], Logits]

_Ids = tuple[int, ...]
_Biases = dict[_Ids, dict[int, float]]  # by the tokens that must come just before
_LARGEST_GROWTH = 1e30  # of a stop token's score, which must stay finite in float32


def processed(processors: list[LogitsProcessor], ids: list[int], logits: Logits) -> Logits:
    """`logits` is never changed. It is itself the result where no processor applies."""
    if not processors:
        return logits
    scores = read_only = logits.view()
    read_only.flags.writeable = False
    for processor in processors:
        scores = processor(ids, scores)
    return logits if scores is read_only else scores


def logits_processors(request: Request, vocab_size: int) -> list[LogitsProcessor]:
    """Those that the request turns on, in the order that they apply."""
    params, checkpoint = request.params, request.checkpoint
    start = len(request.prompt)
    stop_ids = [token for token in checkpoint.stop_ids if token < vocab_size]
    processors: list[LogitsProcessor] = []

    biases = _sequence_biases(request, vocab_size)
    unconditional = biases.pop((), {})
    penalties = params.frequency_penalty, params.presence_penalty
    if unconditional or params.logit_bias or any(penalties):
        offsets = _add(params.logit_bias, _add(unconditional, np.zeros(vocab_size, np.float32)))
        processors.append(_Offsets(start, offsets, *penalties))
    if (ngram_size := checkpoint.no_repeat_ngram_size) == 1:
        processors.append(_Offsets(0, np.zeros(vocab_size, np.float32), 0, np.inf))
    elif ngram_size:
        processors.append(_NoRepeatNgram(0, ngram_size))
    if biases:
        processors.append(partial(_bias_sequences, biases, set(map(len, biases))))
    if (factor := checkpoint.encoder_repetition_penalty) != 1:
        penalty = _RepetitionPenalty(1 / factor, vocab_size)
        processors.append(lambda _, scores: penalty(request.input_ids, scores))
    if params.repetition_penalty != 1:
        processors.append(_RepetitionPenalty(params.repetition_penalty, vocab_size))
    if params.min_tokens:
        processors.append(partial(_suppress, stop_ids, range(start + params.min_tokens)))
    if tokens := [token for token in checkpoint.begin_suppress_tokens if token < vocab_size]:
        first = start + (start == 1 and checkpoint.forced_bos_token_id is not None)
        processors.append(partial(_suppress, tokens, range(first, first + 1)))
    if decay := checkpoint.exponential_decay_length_penalty:
        processors.append(partial(_favour_stopping, stop_ids, start + decay[0], decay[1]))
    for position, token in (
        (1, checkpoint.forced_bos_token_id),
        (start + params.max_tokens - 1, checkpoint.forced_eos_token_id),
    ):
        if token is not None and token < vocab_size:
            processors.append(partial(_force, token, position))
    return processors


def _sequence_biases(request: Request, vocab_size: int) -> _Biases:
    checkpoint = request.checkpoint
    stops = {(token,) for token in checkpoint.stop_ids}
    banned = [word for word in checkpoint.bad_words_ids if word not in stops]
    banned += ((token,) for token in checkpoint.suppress_tokens)
    banned += _ngrams(request.input_ids, checkpoint.encoder_no_repeat_ngram_size)
    biases: _Biases = {}
    for ids, bias in (dict(checkpoint.sequence_bias) | dict.fromkeys(banned, -np.inf)).items():
        if ids[-1] < vocab_size:
            biases.setdefault(ids[:-1], {})[ids[-1]] = bias
    return biases


def _bias_sequences(biases: _Biases, lengths: set[int], ids: list[int], scores: Logits) -> Logits:
    for prefix in {tuple(ids[-length:]) for length in lengths}:
        scores = _add(biases.get(prefix), scores)
    return scores


def _suppress(tokens: list[int], positions: range, ids: list[int], scores: Logits) -> Logits:
    if len(ids) in positions:
        scores = _writable(scores)
        scores[tokens] = -np.inf
    return scores


def _force(token: int, position: int, ids: list[int], scores: Logits) -> Logits:
    if len(ids) == position:
        scores = np.full_like(scores, -np.inf)
        scores[token] = 0
    return scores


def _favour_stopping(
    stop_ids: list[int], start: int, factor: float, ids: list[int], scores: Logits
) -> Logits:
    if len(ids) > start:
        with np.errstate(over="ignore"):
            growth = min(float(np.float64(factor) ** (len(ids) - start)), _LARGEST_GROWTH) - 1
        scores = _writable(scores)
        allowed = [token for token in stop_ids if scores[token] > -np.inf]
        scores[allowed] += np.abs(scores[allowed]) * growth
    return scores


@dataclass
class _Incremental:
    """Keeps a summary of the ids, so that a token costs the same however long the reply is."""

    seen: int

    def unseen(self, ids: list[int], overlap: int = 0) -> list[int]:
        start, self.seen = max(0, self.seen - overlap), len(ids)
        return ids[start:]

    def __copy__(self) -> "_Incremental":
        fork = object.__new__(type(self))
        vars(fork).update({name: copy.copy(value) for name, value in vars(self).items()})
        return fork


@dataclass
class _Offsets(_Incremental):
    """Fixed biases and the frequency and presence penalties, as one addition."""

    offsets: Logits
    frequency: float
    presence: float
    present: set[int] = field(default_factory=set)

    def __call__(self, ids: list[int], scores: Logits) -> Logits:
        for token in self.unseen(ids):
            self.offsets[token] -= self.frequency + (0 if token in self.present else self.presence)
            self.present.add(token)
        return scores + self.offsets


@dataclass
class _NoRepeatNgram(_Incremental):
    size: int
    followers: dict[_Ids, _Ids] = field(default_factory=dict)

    def __call__(self, ids: list[int], scores: Logits) -> Logits:
        for ngram in _ngrams(self.unseen(ids, self.size - 1), self.size):
            if ngram[-1] not in (followers := self.followers.get(ngram[:-1], ())):
                self.followers[ngram[:-1]] = (*followers, ngram[-1])
        banned = self.followers.get(tuple(ids[1 - self.size :]), ())
        return _add(dict.fromkeys(banned, -np.inf), scores)


class _RepetitionPenalty(_Incremental):
    """Divides the positive scores of the ids by a factor, and multiplies the negative."""

    def __init__(self, factor: float, vocab_size: int) -> None:
        super().__init__(0)
        self._factor = factor
        self._factors = np.ones(vocab_size, np.float32)
        self._scratch = np.empty(vocab_size, np.float32)  # a new one would fault its pages in

    def __call__(self, ids: list[int], scores: Logits) -> Logits:
        self._factors[self.unseen(ids)] = self._factor
        scores = _writable(scores)
        np.multiply(scores, self._factors, out=self._scratch)
        scores /= self._factors
        # Choosing by sign takes several times as long.
        return (np.minimum if self._factor > 1 else np.maximum)(scores, self._scratch, out=scores)


def _writable(scores: Logits) -> Logits:
    return scores if scores.flags.writeable else scores.copy()


def _add(biases: dict[int, float] | None, scores: Logits) -> Logits:
    if biases:
        scores = _writable(scores)
        scores[list(biases)] += np.array(list(biases.values()), np.float32)
    return scores


def _ngrams(ids: list[int], size: int) -> Iterable[_Ids]:
    return (tuple(ids[at : at + size]) for at in range(len(ids) - size + 1 if size else 0))
