"""From each token's outputs to spans of the text."""

from dataclasses import dataclass

import numpy as np

from edgellm.runtime.encoders.batches import Floats
from edgellm.runtime.encoders.pooling import FUNCTIONS
from edgellm.runtime.encoders.scanning import END, START, STARTS_WORD
from edgellm.runtime.encoders.tokenizing import Tokens

_LONGEST_ANSWER = 30  # tokens
# The tags of the BIO, BIOES and BILOU schemes.
_OPENING, _CLOSING = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")
_TAGS = ("I-", *_OPENING, *_CLOSING)


@dataclass(frozen=True)
class Entity:
    label: str
    text: str
    start: int  # in characters
    end: int
    score: float


@dataclass(frozen=True)
class Answer:
    text: str
    start: int
    end: int
    score: float


def entities(text: str, tokens: Tokens, logits: Floats, labels: tuple[str, ...]) -> list[Entity]:
    """A word takes its first token's label, and joins the word before it unless its tag says no."""
    probs = FUNCTIONS["softmax"](logits)
    words: list[list[int]] = []
    for index in tokens.text:
        if tokens.rows[index, STARTS_WORD] or not words:
            words.append([])
        words[-1].append(index)
    groups: list[tuple[str, list[list[int]]]] = []
    open_kind = None
    for word in words:
        label = labels[int(probs[word[0]].argmax())]
        tag, kind = (label[:2], label[2:]) if label.startswith(_TAGS) else ("I-", label)
        if kind != open_kind or tag in _OPENING:
            groups.append((kind, []))
        groups[-1][1].append(word)
        open_kind = None if tag in _CLOSING else kind
    found = []
    for kind, group in (group for group in groups if group[0] != "O"):
        score = float(np.mean([probs[word[0]].max() for word in group]))
        found.append(Entity(kind, *_span(text, tokens, group[0][0], group[-1][-1]), score))
    return found


def best_answer(context: str, tokens: Tokens, logits: Floats) -> Answer | None:
    """The first token stands for "no answer here", so it is in the softmax, but never wins."""
    if not tokens.text:
        return None
    inside = np.isin(np.arange(len(logits)), tokens.text)
    counted = inside | (np.arange(len(inside)) == 0)
    starts, ends = FUNCTIONS["softmax"](np.where(counted, logits.T, -np.inf)) * inside
    scores = np.tril(np.triu(np.outer(starts, ends)), _LONGEST_ANSWER - 1)
    first, last = divmod(int(np.where(np.outer(inside, inside), scores, -1).argmax()), len(inside))
    return Answer(*_span(context, tokens, first, last), float(scores[first, last]))


def _span(text: str, tokens: Tokens, first: int, last: int) -> tuple[str, int, int]:
    start, end = int(tokens.rows[first, START]), int(tokens.rows[last, END])
    start = end - len(text[start:end].lstrip())  # some tokens start with their space
    return text[start:end], start, end
