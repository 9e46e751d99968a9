from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from edgellm import EdgellmError
from edgellm.bundle.generation import Sampling
from edgellm.runtime.sampling import sampler as sampling
from edgellm.runtime.sampling.params import SamplingKeywords, SamplingParams, checked_options
from edgellm.runtime.sampling.sampler import Sampler
from edgellm.runtime.sampling.truncation import top_h_count, truncated
from tests.runtime.test_logits_processors import transformers_processors


def once(function):
    """Every draw is from the same logits, so these filters give the same result for each."""
    results = []

    def remembered(*arguments):
        if not results:
            results.append(function(*arguments))
        return results[0]

    return remembered


@given(
    seed=st.integers(0, 1000),
    vocab=st.sampled_from([5, 300, 5000]),
    settings=st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1.0, 1.7]),
        top_k=st.sampled_from([0, 1, 3, 50, 2000]),
        top_p=st.sampled_from([0.05, 0.5, 0.9, 1.0]),
        min_p=st.sampled_from([0.0, 0.05, 0.5]),
    ),
    cutoffs=st.fixed_dictionaries(
        {},
        optional={
            "top_h": st.sampled_from([0.3, 0.8]),
            "typical_p": st.sampled_from([0.2, 0.9]),
            "epsilon_cutoff": st.sampled_from([0.003, 0.1, 0.9]),
            "eta_cutoff": st.sampled_from([0.003, 0.2]),
        },
    ),
)
def test_the_distribution_is_that_of_transformers(seed, vocab, settings, cutoffs):
    logits = 3 * np.random.default_rng(seed).standard_normal(vocab, np.float32)
    logits[0] = -np.inf
    settings = replace(settings, **cutoffs)
    processors = transformers_processors(asdict(settings) | {"do_sample": True})
    scores = processors(torch.tensor([[0]]), torch.tensor(logits[None]))

    expected, draws = scores.softmax(1)[0].double().numpy(), 3000
    sampler = Sampler(settings, seed)
    with mock.patch.multiple(sampling, truncated=once(truncated), top_h_count=once(top_h_count)):
        counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=vocab)
    assert not counts[expected == 0].any()
    # Each token's count, and the running total from the likeliest down, which shows the tail.
    order = np.argsort(-expected)
    for found, share in ((counts, expected), (counts[order].cumsum(), expected[order].cumsum())):
        deviation = np.sqrt(draws * np.abs(share * (1 - share)))
        assert (np.abs(found - draws * share) <= 5 * deviation + 3).all()


def test_draws_follow_the_distribution_and_the_seed():
    logits = np.log(np.array([0.5, 0.3, 0.2], np.float32))

    def draws(seed):
        sampler = Sampler(Sampling(temperature=1), seed)
        return [sampler.sample(logits) for _ in range(4000)]

    assert draws(1) == draws(1) != draws(2)
    np.testing.assert_allclose(np.bincount(draws(1)) / 4000, [0.5, 0.3, 0.2], atol=0.025)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_p": 0},
        {"top_k": 1.5},
        {"typical_p": 2},
        {"top_a": 0.5},
        {"top_a": None},
        {"logit_bias": {1: np.nan}},
        {"logit_bias": {-1: 1}},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(EdgellmError, match=next(iter(option))):
        checked_options(option)


def test_editors_see_every_option():
    assert tuple(SamplingKeywords.__annotations__) == SamplingParams.__struct_fields__


def test_options_may_come_from_numpy_json_or_a_generator():
    options = {"top_k": np.int64(3), "seed": 2**70, "stop": iter("ab"), "top_p": None}
    assert checked_options(options) == {"top_k": 3, "seed": 2**70, "stop": ("a", "b")}
    bias = {np.int32(1): np.float32(2), "3": 4}
    assert checked_options({"logit_bias": bias}) == {"logit_bias": {1: 2, 3: 4}}
