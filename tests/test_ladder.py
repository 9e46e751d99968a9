"""Every case against transformers: the Torch definition, then its bundles."""

import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import edgellm
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.models.families import model_types
from edgellm.models.reference.runner import Reference
from edgellm.models.weights import tensors
from edgellm.quant.blocks import quantize_activations
from edgellm.quant.sources import read_bundle
from tests.cases import CASES, ONE_OF_EACH_FAMILY, ONLY_ON_THE_CPU
from tests.encoder_cases import WITH_ENCODERS, model_type
from tests.support import (
    ROOT,
    assert_matches,
    bundle_logits,
    error_of,
    mostly_large,
    needs,
    reference_logits,
    run_python,
    token_errors,
    token_ids,
    torch_logits,
)

every_case = pytest.mark.parametrize("name", CASES)
ROUNDED = [(name, p) for name, case in CASES.items() for p in case.precisions if p != "fp32"]


def is_quick(name, precision):
    in_every_precision = {"llama-gqa-tied", "mistral", "gemma4-e2b", "mixtral", "jamba"}
    return precision in {"fp32", "int4"} or name in in_every_precision


def chunkings(name):
    tokens = CASES[name].tokens
    return CASES[name].chunkings or [(tokens,), (7, 1, 1, 21, 2, tokens - 32), (1,) * tokens]


@functools.cache
def cached_logits(folder, chunks):
    return reference_logits(folder, token_ids(sum(chunks)), chunks)


def expected_logits(folder, chunks):
    """Few references depend on the chunks. The rest are held to the whole sequence."""
    name = folder.name.removeprefix("checkpoint-")
    by_chunks = "dynamic" in name or CASES[name].chunkings
    return cached_logits(folder, chunks if by_chunks else (sum(chunks),))


def test_every_family_has_a_case():
    decoders = set(map(model_type, CASES))
    assert set(map(model_type, ONE_OF_EACH_FAMILY + ONLY_ON_THE_CPU)) == decoders
    every = decoders | set(map(model_type, WITH_ENCODERS))
    assert {name.replace("-", "_") for name in every} == set(model_types())


@every_case
def test_torch_definition_matches_transformers(name, checkpoint):
    tokens = CASES[name].tokens
    actual = torch_logits(checkpoint(name), token_ids(tokens))
    assert_matches(actual, expected_logits(checkpoint(name), (tokens,)))


@pytest.mark.large
@every_case
def test_every_tensor_moves_the_logits(name, checkpoint):
    original, ids = read_checkpoint(locate(str(checkpoint(name)))), token_ids(CASES[name].telling)
    before = Reference(original.model, original.weights).logits(ids).numpy()
    torch.manual_seed(0)
    # The final norm undoes the last layer's scalar.
    scalars = [tensor for tensor in tensors(original.model) if tensor.endswith("layer_scalar")]
    for changed in sorted(tensors(original.model).keys() - set(scalars[-1:])):

        def rows(tensor, start, stop, changed=changed):
            values = original.weights.rows(tensor, start, stop)
            return values + 0.3 * torch.randn_like(values).sign() if tensor == changed else values

        after = Reference(original.model, SimpleNamespace(rows=rows)).logits(ids).numpy()
        assert error_of(after, before) > 1e-3, changed


@every_case
def test_fp32_bundle_matches_transformers(name, checkpoint, bundle, kernels):
    model, tokens = edgellm.load(bundle(name)), CASES[name].tokens
    assert model.engine.native == (kernels != "0")
    ids = token_ids(tokens)
    for chunks in chunkings(name):
        actual = bundle_logits(model, ids[: sum(chunks)], chunks)
        assert_matches(actual, expected_logits(checkpoint(name), chunks))
    assert_matches(model.start().feed(ids), expected_logits(checkpoint(name), (tokens,))[-1])


@pytest.mark.parametrize(("name", "precision"), mostly_large(ROUNDED, is_quick))
def test_rounded_bundle_matches_torch_on_the_same_weights(name, precision, bundle, kernels):
    model, ids = edgellm.load(bundle(name, precision)), token_ids(CASES[name].tokens)
    stored = read_bundle(model.bundle)
    reference = Reference(stored.model, stored.weights, model.manifest.kv_dtype)
    expected = reference.logits(ids).numpy()
    # What rounding explains for each token: first, a key or value on a float16 boundary.
    allowed = np.full(len(ids), 2e-3)
    if precision in {"int4", "int5"} or (precision == "int8" and kernels == "0"):
        rounded = reference.logits(ids, hook=lambda _, x: quantize_activations(x)).numpy()
        allowed += 2 * token_errors(rounded, expected)
    if precision.endswith("int8-kv"):
        # The reference rounds KV too, so only values on a boundary can differ.
        exact = Reference(stored.model, stored.weights).logits(ids).numpy()
        allowed = token_errors(exact, expected)
    assert 1e-3 < allowed.mean() < 0.1
    for chunks in [(len(ids),)] if model.manifest.whole_feeds else chunkings(name):
        errors = token_errors(bundle_logits(model, ids, chunks), expected)
        assert errors.max() < allowed.max()
        assert errors.mean() < 0.75 * allowed.mean()


@pytest.mark.parametrize("length", [7, 8, 9, 30])
def test_a_window_of_8_is_the_token_and_the_7_before_it(length, checkpoint, bundle, kernels):
    model, ids = edgellm.load(bundle("mistral")), token_ids(length)
    expected = reference_logits(checkpoint("mistral"), ids)
    assert_matches(bundle_logits(model, ids), expected)
    assert_matches(bundle_logits(model, ids, [1] * length), expected)


ON_OLDEST = """
import json, sys, numpy, onnxruntime, edgellm
from edgellm.runtime.cache.slots import Feed, Slots
assert (onnxruntime.__version__, numpy.__version__) == ("1.23.2", "1.26.4")
for folder, ids, output in json.loads(sys.argv[1]):
    model = edgellm.load(folder)
    Slots(model.engine, 1).run([Feed(0, 0, ids[:8], 8, wanted=0)])
    sequence = model.start()
    parts = [ids[:-20], ids[-20:-10], *([token] for token in ids[-10:])]
    numpy.save(output, numpy.concatenate([sequence.feed(p, all_logits=True) for p in parts]))
assert not {"torch", "transformers", "onnx"} & set(sys.modules)
"""


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.large)])
def test_bundles_run_alike_on_the_oldest_onnxruntime(quick, bundle, kernels, tmp_path):
    oldest = ROOT / "build" / "oldest-runtime"
    needs(oldest.exists(), "the oldest ONNX Runtime, which `make test` installs")
    rows = [(name, "fp32") for name in CASES] + ROUNDED
    rows = [row for row in rows if is_quick(*row) == quick]
    jobs = [
        (str(bundle(*row)), token_ids(CASES[row[0]].tokens), str(tmp_path / f"{index}.npy"))
        for index, row in enumerate(rows)
    ]
    run_python(ON_OLDEST, json.dumps(jobs), PYTHONPATH=str(oldest))
    for row, (folder, ids, output) in zip(rows, jobs, strict=True):
        newest = bundle_logits(edgellm.load(folder), ids, [len(ids) - 20, 10] + [1] * 10)
        # Each version's MatMulNBits rounds activations in its own way.
        limit = {"fp32": 1e-4, "fp16": 2e-3}.get(row[1], 0.05 if kernels == "0" else 2e-3)
        errors = token_errors(np.load(output), newest)
        if row in {(name, "int4") for name in ("retnet", "gpt-neo", "reformer")}:
            # Their stock operators differ in the last bit, which tips an activation's rounding.
            stored = read_bundle(edgellm.load(folder).bundle)
            run = functools.partial(Reference(stored.model, stored.weights).logits, ids)
            rounded = run(hook=lambda _, x: quantize_activations(x))
            assert errors.max() < error_of(rounded.numpy(), run().numpy())
            errors = np.median(errors)
        assert errors.max() < limit, row
