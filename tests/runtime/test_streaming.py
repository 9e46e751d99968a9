import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from edgellm.runtime.text.detokenizer import Detokenizer, SpaceCleaner, StopStrings
from tests.support import END, byte_fallback_tokenizer


def byte_level_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # The last token ends one character and starts the next: ď is C4 8F.
    vocab = {piece: index for index, piece in enumerate([*alphabet, "ıÄ"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("ı", "Ä")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


both_kinds = pytest.mark.parametrize(
    "tokenizer", [byte_fallback_tokenizer(), byte_level_tokenizer()], ids=["fallback", "level"]
)
texts = st.lists(st.sampled_from(["夢", "🦜", "ď", " ", " the", "a", "\n"]), max_size=12).map(
    "".join
)


def stream(tokenizer, ids, before=()):
    detokenizer = Detokenizer(tokenizer.decode, before)
    return "".join([*map(detokenizer.push, ids), detokenizer.flush()])


@both_kinds
@given(text=texts)
def test_pieces_join_to_the_whole_decode(tokenizer, text):
    ids = tokenizer.encode("夢🦜ď" + text).ids
    assert stream(tokenizer, ids) == tokenizer.decode(ids) == "夢🦜ď" + text


@both_kinds
@given(prompt=texts)
def test_a_continuation_keeps_its_leading_space(tokenizer, prompt):
    before, whole = tokenizer.encode("a" + prompt).ids, tokenizer.encode(f"a{prompt} b夢").ids
    assert stream(tokenizer, whole[len(before) :], before) == " b夢"


@both_kinds
def test_stopping_in_mid_character_drops_only_that_character(tokenizer):
    ids = tokenizer.encode("a 夢🦜").ids
    assert [stream(tokenizer, ids[:-cut]) for cut in (1, 2, 3, 4)] == ["a 夢"] * 4


def test_hidden_tokens_and_bad_bytes_cost_no_other_text():
    tokenizer = byte_fallback_tokenizer()
    dream, space_b = tokenizer.encode("a夢").ids, [tokenizer.token_to_id("▁b")]
    assert stream(tokenizer, [*dream, END, *space_b]) == "a夢 b"
    assert stream(tokenizer, space_b, [*dream, *[END] * 20]) == " b"
    assert stream(tokenizer, [*dream, tokenizer.token_to_id("<0xFF>"), *space_b]) == "a夢\ufffd b"


@given(
    parts=st.lists(st.text("ab", max_size=3), max_size=8),
    stop=st.text("ab", min_size=1, max_size=4),
)
def test_a_stop_string_is_found_across_pieces_and_never_shown(parts, stop):
    stops, shown = StopStrings([stop, "abc"]), ""
    for part in parts:
        shown += stops.push(part)
        if stops.stopped:
            break
    whole = "".join(parts)
    assert (shown + stops.flush(), stops.stopped) == (whole.split(stop)[0], stop in whole)


@pytest.mark.parametrize(
    ("tokenizer", "first", "repeated", "last"),
    [
        (byte_fallback_tokenizer(), "a", "<end>", "▁b"),
        (byte_fallback_tokenizer(), "a", "<0xFF>", "▁b"),
        (byte_level_tokenizer(), "Ä", "ıÄ", "ı"),
        (byte_level_tokenizer(), "a", "Ä", "ı"),
    ],
    ids=["hidden", "bad bytes", "never a whole character", "never the rest of one"],
)
def test_a_long_run_that_shows_nothing_is_not_decoded_again_and_again(
    tokenizer, first, repeated, last
):
    ids, decoded = [tokenizer.token_to_id(t) for t in (first, *[repeated] * 1000, last)], []
    detokenizer = Detokenizer(lambda part: decoded.append(len(part)) or tokenizer.decode(part))
    assert "".join([*map(detokenizer.push, ids), detokenizer.flush()]) == tokenizer.decode(ids)
    assert sum(decoded) < 30 * len(ids)


@given(st.lists(st.sampled_from([" ", " ", " '", " n", "'", "'t", *"ntsvre.a"]), max_size=14))
@example([" n", " '", " ", "t", " ", " '", " ", "v", "e"])
def test_spaces_are_cleaned_up_as_if_in_the_whole_text(pieces):
    cleaner = SpaceCleaner()
    cleaned = "".join([*map(cleaner.push, pieces), cleaner.push("", last=True)])
    assert cleaned == PreTrainedTokenizerBase.clean_up_tokenization(None, "".join(pieces))
