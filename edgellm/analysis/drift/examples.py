"""Drift that a person can read: where greedy text first differs, and the worst passages."""

from dataclasses import dataclass

import numpy as np

from edgellm.analysis.drift.metrics import Scores
from edgellm.models.reference.runner import Reference
from edgellm.runtime.model import Model
from edgellm.runtime.text.detokenizer import Detokenizer

GREEDY_TOKENS = 64
_EXCERPT_TOKENS = 48
_EXCERPTS = 5


@dataclass(frozen=True)
class Divergence:
    """Both models continue a prompt greedily. The last two are None if they never differ."""

    prompt: str
    same_tokens: int
    same_text: str
    bundle_token: str | None
    reference_token: str | None


@dataclass(frozen=True)
class Token:
    text: str
    kl: float  # of the prediction for this token
    bundle_guess: str  # its top token
    reference_guess: str


@dataclass(frozen=True)
class Excerpt:
    passage: int
    position: int
    mean_kl: float
    tokens: list[Token]


def first_divergence(model: Model, reference: Reference, prompt: list[int]) -> Divergence:
    sequence = model.start()
    generated: list[int] = []
    while len(generated) < min(GREEDY_TOKENS, model.manifest.context - len(prompt)):
        generated.append(int(sequence.feed(generated[-1:] or prompt).argmax()))
        if generated[-1] in model.manifest.generation.stop_ids:
            break
    # Until they differ, the reference would have generated the same, so one pass over it will do.
    chunks = [len(prompt)] + [1] * (len(generated) - 1)
    logits = reference.logits(prompt + generated[:-1], first=len(prompt) - 1, chunks=chunks)
    expected = logits.argmax(1).tolist()
    same = next((i for i, token in enumerate(generated) if token != expected[i]), len(generated))
    ours, theirs = (
        _token_text(model, tokens[same]) if same < len(generated) else None
        for tokens in (generated, expected)
    )
    detokenizer = Detokenizer(model.text.decode, prompt)
    text = "".join(map(detokenizer.push, generated[:same])) + detokenizer.flush()
    return Divergence(model.text.decode(prompt), same, text, ours, theirs)


def worst_excerpts(model: Model, passages: list[list[int]], scores: list[Scores]) -> list[Excerpt]:
    """The worst span of each of the worst passages."""
    spans = []
    for index, passage_scores in enumerate(scores):
        width = min(_EXCERPT_TOKENS, len(passage_scores))
        means = np.convolve(passage_scores["kl"], np.ones(width) / width, "valid")
        spans.append((float(means.max()), index, int(means.argmax()), width))
    excerpts = []
    for mean, index, start, width in sorted(spans, reverse=True)[:_EXCERPTS]:
        ids = passages[index]
        detokenizer = Detokenizer(model.text.decode, ids[: start + 1])
        tokens = []
        for token, row in zip(ids[start + 1 :], scores[index][start:][:width], strict=False):
            tops = (_token_text(model, int(row[name])) for name in ("top", "reference_top"))
            tokens.append(Token(detokenizer.push(token), float(row["kl"]), *tops))
        excerpts.append(Excerpt(index, start, mean, tokens))
    return excerpts


def _token_text(model: Model, token: int) -> str:
    """Decoded after itself, since some tokenizers drop the space that starts a text."""
    alone = model.text.decode([token])
    return model.text.special.get(token) or model.text.decode([token, token])[len(alone) :] or alone
