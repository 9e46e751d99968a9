"""From tokens' labels to stretches of the text."""

import numpy as np

import edgellm
from edgellm.runtime.encoders.spans import best_answer, entities


def test_words_join_into_entities_by_their_first_tokens(bundle):
    text = "to new york, ab cd"
    (tokens,) = edgellm.load(bundle("bert-token")).tokenizer.encode_all([text], None, False)
    starts = {3: 1, 7: 2, 13: 1, 16: 1}  # by character; every other token says O
    logits = 9 * np.eye(3)[[starts.get(start, 0) for start, _ in tokens.offsets]]
    found = entities(text, tokens, logits, ("O", "B-PLACE", "I-PLACE"))
    assert [(e.label, e.text, e.start) for e in found] == [
        ("PLACE", "new york", 3),
        ("PLACE", "ab", 13),
        ("PLACE", "cd", 16),
    ]


def test_an_answer_lies_in_the_context_and_ends_after_it_starts(bundle):
    (tokens,) = edgellm.load(bundle("bert-answer")).tokenizer.windows("a", "b c d", 20)
    # [CLS] a [SEP] b c d [SEP]: the best start and end alone are the question's, or out of order.
    logits = np.array([[0, 9, 0, 0, 4, 1, 0], [0, 9, 0, 4, 0, 3, 0]], np.float32).T
    assert best_answer("b c d", tokens, logits).text == "c d"
