"""Biases, penalties and bans, against transformers'."""

import copy
import json
import sys
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.generation import GenerationDefaults, Sampling
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.runtime.sampling.logits_processors import logits_processors, processed
from edgellm.runtime.sampling.request import make_request
from edgellm.runtime.sampling.selector import TokenSelector
from tests.support import edit_json

VOCAB, STEPS, STOP = 6, 9, 2
tokens = st.integers(0, VOCAB - 1)
words = st.lists(tokens, min_size=1, max_size=3)


def transformers_processors(options, prompt=(0,), source=(0,)):
    config = transformers.GenerationConfig()
    vars(config).update(options, _eos_token_tensor=torch.tensor([STOP]))
    model = transformers.GenerationMixin()
    model.config = SimpleNamespace(is_encoder_decoder=False)
    return model._get_logits_processor(config, len(prompt), torch.tensor([source]), device="cpu")


def request_of(options, prompt, max_tokens, source=(), **given):
    sampling = {key: options[key] for key in Sampling.__struct_fields__ if key in options}
    rest = {key: value for key, value in options.items() if key not in sampling}
    defaults = msgspec.convert(
        rest | {"sampling": sampling, "stop_ids": [STOP]}, GenerationDefaults
    )
    manifest = SimpleNamespace(generation=defaults, task="", context=10**4, vocab_size=VOCAB)
    request = make_request(manifest, prompt, {"max_tokens": max_tokens, "seed": 0} | given)
    return replace(request, input_ids=list(source))


@settings(max_examples=120)
@given(
    prompt=words,
    source=st.lists(tokens, min_size=1, max_size=5),
    reply=st.lists(tokens, min_size=STEPS, max_size=STEPS),
    options=st.fixed_dictionaries(
        {},
        optional={
            "repetition_penalty": st.sampled_from([0.7, 1.5]),
            "encoder_repetition_penalty": st.sampled_from([0.6, 1.3]),
            "no_repeat_ngram_size": st.integers(1, 3),
            "encoder_no_repeat_ngram_size": st.integers(1, 3),
            "bad_words_ids": st.lists(words, min_size=1, max_size=3).map(lambda w: [*w, [1, 4]]),
            "sequence_bias": st.lists(
                st.tuples(words, st.sampled_from([-2.0, 3.0])).map(list), min_size=1, max_size=4
            ),
            "suppress_tokens": st.sampled_from([[1], [STOP, 3, 99]]),
            "begin_suppress_tokens": st.sampled_from([[4], [STOP, 3, 99]]),
            "forced_bos_token_id": st.just(5),
            "min_new_tokens": st.integers(1, 4),
            "exponential_decay_length_penalty": st.sampled_from([[0, 1.5], [3, 0.8]]),
        },
    ),
)
def test_scores_are_those_of_transformers(prompt, source, reply, options):
    theirs = transformers_processors(options, prompt, source)
    ours = logits_processors(request_of(options, prompt, STEPS, source), VOCAB)
    for step, logits in enumerate(np.random.default_rng(0).standard_normal((STEPS, VOCAB), "f")):
        ids, original = prompt + reply[:step], logits.copy()
        expected = theirs(torch.tensor([ids]), torch.tensor(logits[None]))
        processed(list(map(copy.copy, ours)), [*ids, 3], logits)  # another beam
        np.testing.assert_allclose(processed(ours, ids, logits), expected[0], rtol=1e-5, atol=1e-6)
        assert (logits == original).all()  # log-probabilities are taken from them afterwards


def test_frequency_and_presence_count_only_the_reply():
    penalties = {"frequency_penalty": 0.5, "presence_penalty": 2}
    processors = logits_processors(request_of(penalties, [0], STEPS, logit_bias={3: 7}), 4)
    scores = processed(processors, [0, 1, 1, 1, 2], np.zeros(4, np.float32))
    assert scores.tolist() == [0, -3.5, -2.5, 7]


def test_a_reply_with_no_token_left_is_an_error():
    request = request_of({"suppress_tokens": [0, 1], "min_new_tokens": 1, "temperature": 1}, [0], 9)
    with pytest.raises(EdgellmError, match="suppress_tokens"):
        TokenSelector(request).choose(np.zeros(3, np.float32))


def work_of(call):
    """Lines of Python that ran, and the peak of memory, which also shows work inside NumPy."""
    lines, tracer = [0], sys.gettrace()

    def count(*_):
        lines[0] += 1
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        call()
        return np.array([lines[0], tracemalloc.get_traced_memory()[1]])
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 1, "presence_penalty": 1},
        {"frequency_penalty": 1, "repetition_penalty": 1.2},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3, "bad_words_ids": [[7, 8]], "temperature": 1},
    ],
)
def test_the_4000th_token_takes_no_more_work_than_the_400th(options):
    request = request_of(options | {"suppress_tokens": [STOP]}, [0], 5000)
    selector = TokenSelector(request)
    logits = np.zeros(5000, np.float32)
    work = []
    for length in (400, 4000):
        while len(selector.ids) < length:
            selector.choose(logits)
        # The median passes over a step in which a list or a table doubles.
        work.append(np.median([work_of(lambda: selector.choose(logits)) for _ in range(9)], axis=0))
    assert len(set(selector.ids)) > 2000
    assert (work[1] <= 1.02 * work[0]).all()


@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3}, {"num_beams": 2, "renormalize_logits": True}], ids=str
)
def test_a_checkpoints_options_give_transformers_replies(search, own_checkpoint, own_bundle):
    def replies():
        reference = transformers.AutoModelForCausalLM.from_pretrained(own_checkpoint)
        defaults = read_checkpoint(locate(str(own_checkpoint))).text.generation
        edit_json(own_bundle / "edgellm.json", generation=msgspec.to_builtins(defaults))
        model = edgellm.load(own_bundle)
        for speculate in (True, False):
            reply = model.generate("the cat the cat the", max_tokens=40, speculate=speculate)
            _, prompt = "".join(reply), torch.tensor([reply.prompt_ids])
            expected = reference.generate(prompt, max_new_tokens=40)[0, prompt.shape[1] :].tolist()
            assert reply.ids == expected[: len(expected) - (expected[-1] == STOP)]
        return reply.ids

    file = own_checkpoint / "generation_config.json"
    file.write_text(json.dumps(search | {"eos_token_id": STOP}))
    ids = replies()
    # Each takes away something that the last reply had.
    for option, value_for in {
        "begin_suppress_tokens": lambda ids: ids[:1],
        "suppress_tokens": lambda ids: ids[2:3],
        "bad_words_ids": lambda ids: [ids[3:5], [STOP]],
        "sequence_bias": lambda ids: [[ids[1:3], -np.inf], [[40], 0.5]],
        "no_repeat_ngram_size": lambda _: 1,
        "exponential_decay_length_penalty": lambda _: [9, 1.5],
    }.items():
        edit_json(file, **{option: value_for(ids)})
        before, ids = ids, replies()
        assert ids != before, option
