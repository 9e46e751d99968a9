"""Texts that are read in windows get the tokens of reading them whole, in far less memory."""

import functools
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from edgellm.errors import TooLong
from edgellm.runtime.encoders import scanning, tokenizing
from edgellm.runtime.encoders.scanning import Scanner, rows_of
from edgellm.runtime.encoders.tokenizing import EncoderTokenizer
from tests.support import byte_fallback_tokenizer

SENTENCE = "the cat sat on a mat, and it's 12345 miles to Zürich; aaaa aaaaaaa ==== 東京 大学"
WORDS = SENTENCE.split()
KINDS = ["wordpiece", "byte-level", "unigram", "one-word"]
RUNS = [
    " ",
    "\n",
    " \t",
    "\u200b",
    "\u200b ",
    "\u0301",
    "a",
    "ab",
    "=",
    "7",
    "東京",
    "🦜",
    "a\u200b",
]


@functools.cache
def tokenizer_of(kind):
    """Small ones in the manner of BERT, RoBERTa, XLM-RoBERTa and Llama 2."""
    if kind == "one-word":
        return byte_fallback_tokenizer()
    options = {
        "vocab_size": 330,
        "special_tokens": ["<s>", "</s>", "<unk>"],
        "show_progress": False,
    }
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
        alphabet = splitters.ByteLevel.alphabet()
        tokenizer.train_from_iterator(
            [f"{SENTENCE}    ."], trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        )
    else:
        pieces = sorted({w[a:b] for w in WORDS for a in range(5) for b in range(a + 1, 6)} - {""})
        pieces = [*options["special_tokens"], *pieces]
    if kind == "wordpiece":
        pieces += [f"##{piece}" for piece in pieces]
        vocab = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    elif kind == "unigram":
        scores = random.Random(0)
        scored = [(piece, -scores.uniform(5, 9)) for piece in [*pieces, "▁", "▁the", "▁a"]]
        tokenizer = Tokenizer(models.Unigram(scored, unk_id=2))
        spaces = normalizers.Replace(Regex(r"\s+"), " ")
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Replace("\u200b", ""), spaces, normalizers.Strip()]
        )
        tokenizer.pre_tokenizer = splitters.Metaspace()
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 1)]
        )
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    tokenizer.add_tokens([AddedToken("the cat sat on", rstrip=True)])
    return tokenizer


def random_text(draw, parts):
    def part():
        if draw.random() < 0.5:
            return " ".join(draw.choices(WORDS, k=draw.randrange(60)))
        if draw.random() < 0.3:
            return draw.choice(["<mask>", "the cat sat on", "</s>", " "])
        if draw.random() < 0.3:
            return "".join(draw.choices(WORDS, k=draw.randrange(400)))
        return draw.choice(RUNS) * draw.choice([1, 3, 99, 101, draw.randrange(3000)])

    return "".join(part() for _ in range(draw.randrange(parts))) or "a"


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(scanning, "_WINDOW", 300)
    for module in (scanning, tokenizing):
        monkeypatch.setattr(module, "FIRST_WINDOW", 100)


def cutting(tokenizer, *arguments, **options):
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.enable_truncation(*arguments, **options)
    return copy


def assert_same(tokens, expected):
    assert (tokens.ids.tolist(), tokens.types.tolist()) == (expected.ids, expected.type_ids)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_join_into_the_whole_texts_tokens_offsets_and_words(kind, small_windows):
    tokenizer = tokenizer_of(kind)
    for seed in range(40):
        text = random_text(random.Random(seed), 12)
        expected = rows_of(tokenizer.encode(text, add_special_tokens=False))
        actual = np.concatenate(list(Scanner(tokenizer).scan(text)))
        np.testing.assert_array_equal(actual, expected, f"seed {seed}")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(kind, side, small_windows):
    tokenizer = tokenizer_of(kind)
    for seed in range(12):
        draw = random.Random(seed)
        length, (a, b, c) = draw.randrange(200, 300), (random_text(draw, 7) for _ in range(3))
        texts = [a, b, "the", (a, b), (b, a), (a, c), (a, a), (a + " the", a), ("a", c), (c, "a")]
        actual = EncoderTokenizer(tokenizer, length, side, False).encode(texts, truncate=True)
        expected = cutting(tokenizer, length, direction=side).encode_batch_fast(texts)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("kind", KINDS)
def test_a_questions_windows_are_those_of_the_library(kind, small_windows):
    tokenizer = tokenizer_of(kind)
    ours = EncoderTokenizer(tokenizer, 64, "right", False)
    theirs = cutting(tokenizer, 64, stride=16, strategy="only_second")
    for seed in range(8):
        context = random_text(random.Random(seed), 8)
        first = theirs.encode("the mat", context)
        for tokens, expected in zip(
            ours.windows("the mat", context), [first, *first.overflowing], strict=True
        ):
            assert tokens.ids.tolist() == expected.ids
            assert list(tokens.text) == [i for i, s in enumerate(expected.sequence_ids) if s == 1]


class Metered:
    """A tokenizer that notes how many characters each call is given."""

    def __init__(self, tokenizer):
        self.tokenizer, self.calls = tokenizer, []

    def __getattr__(self, name):
        def call(texts, **options):
            self.calls.append(sum(map(len, texts)))
            return getattr(self.tokenizer, name)(texts, **options)

        metered = name in {"encode", "encode_batch", "encode_batch_fast"}
        return call if metered else getattr(self.tokenizer, name)


def metered(kind, side="right"):
    tokenizer = Metered(tokenizer_of(kind))
    return EncoderTokenizer(tokenizer, 256, side, False), tokenizer.calls


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_only_the_part_that_is_kept_is_tokenized(kind, side):
    (tokenizer, calls), text = metered(kind, side), " ".join(WORDS * 50_000)
    assert [len(t.ids) for t in tokenizer.encode([text, ("cat", text)], True)] == [256, 256]
    with pytest.raises(
        TooLong, match=r"Text 2 has at least 2\d\d tokens, and this model takes 256"
    ):
        list(tokenizer.encode(["cat", text], False))
    with pytest.raises(TooLong, match="question has over 128 tokens"):
        next(tokenizer.windows(text, "cat"))
    assert sum(calls) < 20_000 < len(text) / 100


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        *(("wordpiece", run) for run in (" ", "\u200b", "\u0301 \n", "a", "東京")),
        *(("unigram", run) for run in (" ", "\u200b", "🦜", "東京cat")),
        *(("byte-level", run) for run in (" ", "a", "東京")),
        ("one-word", "the cat "),
    ],
)
def test_a_long_run_is_never_tokenized_at_once(kind, run):
    (tokenizer, calls), text = metered(kind), f"the ca{run * (150_000 // len(run))}t sat"
    (tokens,) = tokenizer.encode([text], True)
    assert_same(tokens, cutting(tokenizer_of(kind), 256).encode(text))
    assert max(calls) < 50_000


def test_a_word_whose_first_tokens_depend_on_its_length_has_a_limit():
    tokenizer, calls = metered("unigram")
    with pytest.raises(TooLong, match="over 100,000 characters, from character 0"):
        list(tokenizer.encode(["a" * 4_000_000], True))
    assert max(calls) < 200_000


def test_a_long_query_is_counted_only_as_far_as_its_passages_go():
    (tokenizer, calls), query = metered("wordpiece"), "cat " * 1_000_000
    pairs = [(query, "mat " * count) for count in range(1000, 1020)]
    assert [len(tokens.text) for tokens in tokenizer.encode(pairs, True)] == [126] * 20
    assert sum(calls) < 120_000


def test_many_texts_are_tokenized_a_few_at_a_time():
    tokenizer, calls = metered("wordpiece")
    next(tokenizer.encode((f"cat {number}" for number in range(10**9)), False))
    assert 1000 < sum(calls) < 40_000
