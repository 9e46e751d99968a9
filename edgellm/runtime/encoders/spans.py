"""From each token's outputs to stretches of the text."""

from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding as Tokens

from edgellm.runtime.encoders.batches import Floats
from edgellm.runtime.encoders.pooling import FUNCTIONS

_LONGEST_ANSWER = 30  # tokens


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
    """A word takes its first token's label. A word labelled I-X goes on from one of kind X."""
    chances, words = FUNCTIONS["softmax"](logits), dict[int, list[int]]()
    for index, word in enumerate(tokens.word_ids):
        if word is not None:
            words.setdefault(word, []).append(index)
    groups: list[tuple[str, list[list[int]]]] = []
    for own in words.values():
        label = labels[int(chances[own[0]].argmax())]
        kind = label[2:] if label.startswith(("B-", "I-")) else label
        if groups and label.startswith("I-") and groups[-1][0] == kind:
            groups[-1][1].append(own)
        else:
            groups.append((kind, [own]))
    found = []
    for kind, group in (group for group in groups if group[0] != "O"):
        score = float(np.mean([chances[own[0]].max() for own in group]))
        found.append(Entity(kind, *_stretch(text, tokens, group[0][0], group[-1][-1]), score))
    return found


def best_answer(context: str, tokens: Tokens, logits: Floats) -> Answer | None:
    """The first token stands for "no answer here", so it takes its share and is never chosen."""
    inside = np.array([part == 1 for part in tokens.sequence_ids])
    if not inside.any():
        return None
    counted = inside | (np.arange(len(inside)) == 0)
    starts, ends = FUNCTIONS["softmax"](np.where(counted, logits.T, -np.inf)) * inside
    scores = np.tril(np.triu(np.outer(starts, ends)), _LONGEST_ANSWER - 1)
    first, last = divmod(int(np.where(np.outer(inside, inside), scores, -1).argmax()), len(inside))
    return Answer(*_stretch(context, tokens, first, last), float(scores[first, last]))


def _stretch(text: str, tokens: Tokens, first: int, last: int) -> tuple[str, int, int]:
    start, end = tokens.offsets[first][0], tokens.offsets[last][1]
    start = end - len(text[start:end].lstrip())  # some tokens start with their space
    return text[start:end], start, end
