"""A generation config's settings and beam search, against transformers' `generate`."""

import functools
import json
import shutil

import pytest
import torch
import transformers

import edgellm
from edgellm import EdgellmError
from tests.support import assert_matches, edit_json, state_of

PROMPT = "the quick brown fox"
OPTIONS = [
    {},
    {"no_repeat_ngram_size": 2, "min_length": 12, "repetition_penalty": 1.3},
    {"num_beams": 3},
    {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
    | {"min_length": 8, "forced_bos_token_id": 7, "forced_eos_token_id": 2},
    {"num_beams": 2, "early_stopping": "never", "length_penalty": 0.5, "min_new_tokens": 3},
    {"num_beams": 3, "length_penalty": -1.0, "repetition_penalty": 1.5},
]


@functools.cache
def reference_of(folder, decoder_only):
    kind = "AutoModelForCausalLM" if decoder_only else "AutoModelForSeq2SeqLM"
    return getattr(transformers, kind).from_pretrained(folder)


def with_options(folder, copy, options):
    """A bundle's generation defaults are safe to edit."""
    shutil.copytree(folder, copy)
    generation = json.loads((copy / "edgellm.json").read_text())["generation"]
    rest = dict(options)
    generation["sampling"]["repetition_penalty"] = rest.pop("repetition_penalty", 1.0)
    edit_json(copy / "edgellm.json", generation=generation | rest)
    return edgellm.load(copy, "cpu")


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize(
    ("name", "device"), [("t5", None), ("bart", None), ("jamba", None), ("jamba", "cuda")]
)
def test_replies_are_those_of_transformers(name, device, options, checkpoint, bundle, tmp_path):
    reference = reference_of(checkpoint(name), name == "jamba")
    stops = list(range(2, 300, 9))  # so many that beams end at different lengths
    model = with_options(
        bundle(name, "fp32", device), tmp_path / "copy", options | {"stop_ids": stops}
    )
    for prompt in (PROMPT, "a", "ab the"):
        reply = model.generate(prompt, max_tokens=16)
        _, ids = "".join(reply), torch.tensor([reply.prompt_ids])
        whole = reference.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=16,
            eos_token_id=stops,
            **options,
        )[0].tolist()
        expected = whole[len(reply.prompt_ids) if name == "jamba" else 1 :]
        assert reply.ids == expected[: len(expected) - (expected[-1] in stops)]


def test_a_checkpoints_own_options_reach_the_bundle(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("bart"), tmp_path / "source")
    edit_json(source / "generation_config.json", **OPTIONS[3])
    model = edgellm.load(edgellm.export(source, tmp_path / "bundle"))
    assert {key: getattr(model.manifest.generation, key) for key in OPTIONS[3]} == OPTIONS[3]
    sampled = [[*model.generate(PROMPT, max_tokens=8, temperature=1, seed=seed)] for seed in (1, 2)]
    assert sampled[0] != sampled[1]
    with pytest.raises(EdgellmError, match="does not sample"):
        model.generate(PROMPT, num_beams=2, temperature=1)


@pytest.mark.parametrize("beams", [1, 3])
def test_the_encoder_runs_once_and_the_reply_streams(beams, bundle, monkeypatch):
    model, calls = edgellm.load(bundle("t5")), []
    for name in ("read_source", "run"):
        method = getattr(model.engine, name)
        monkeypatch.setattr(
            model.engine, name, lambda *a, n=name, f=method, **k: calls.append(n) or f(*a, **k)
        )
    reply = model.generate(PROMPT, max_tokens=60, min_tokens=60, num_beams=beams, speculate=False)
    next(reply)
    assert calls.count("run") < 60
    "".join(reply)
    assert (calls.count("read_source"), calls.count("run"), len(reply.ids)) == (1, 60, 60)


def test_a_snapshot_carries_its_source(bundle):
    model = edgellm.load(bundle("bart"))
    first, second = model.start([5, 6, 7]), model.start([9] * 20)
    first.feed([2, 8])
    second.restore(first.snapshot())
    assert_matches(second.feed([4]), first.feed([4]))
    assert len(state_of(first).tensors) == 4, "only the decoder's own keys and values grow"


def test_an_encoder_decoder_is_calibrated(checkpoint, bundle, tmp_path, short_calibration):
    calibrated = edgellm.quantize(checkpoint("t5"), tmp_path / "int4")
    better, worse = (
        edgellm.measure_drift(folder, chunks=2) for folder in (calibrated, bundle("t5", "int4"))
    )
    assert calibrated.calibration and better.figures["mean_kl"] < 2 * worse.figures["mean_kl"]
