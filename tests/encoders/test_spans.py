"""From tokens' labels to stretches of the text."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from edgellm.runtime.encoders.scanning import START
from edgellm.runtime.encoders.spans import best_answer, entities
from edgellm.runtime.encoders.tokenizing import EncoderTokenizer


@pytest.fixture
def tokenizer(checkpoint):
    file = checkpoint("bert-token") / "tokenizer.json"
    return EncoderTokenizer(Tokenizer.from_file(str(file)), 20, "right", False)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X B-X", ["new york", "ab", "cd"]),
        ("I-X I-X I-X I-Y", ["new york", "ab", "cd"]),
        ("X X X X", ["new york", "ab cd"]),
        ("B-X E-X S-X I-X", ["new york", "ab", "cd"]),
        ("U-X L-X B-X L-X", ["new", "york", "ab cd"]),
    ],
)
def test_words_join_into_entities_by_their_first_tokens(tags, expected, tokenizer):
    text, labels = "to new york, ab cd", ("O", *tags.split())
    (tokens,) = tokenizer.encode([text], False, offsets=True)
    starts = {3: 1, 7: 2, 13: 3, 16: 4}  # by character; every other token says O
    logits = 9 * np.eye(5)[[starts.get(start, 0) for start in tokens.rows[:, START]]]
    found = entities(text, tokens, logits, labels)
    assert [entity.text for entity in found] == expected
    assert (found[0].label, found[0].start) == ("X", 3)


def test_an_answer_lies_in_the_context_and_ends_after_it_starts(tokenizer):
    (tokens,) = tokenizer.windows("a", "b c d")
    # [CLS] a [SEP] b c d [SEP]: the best start and end alone are the question's, or out of order.
    logits = np.array([[0, 9, 0, 0, 4, 1, 0], [0, 9, 0, 4, 0, 3, 0]], np.float32).T
    assert best_answer("b c d", tokens, logits).text == "c d"
