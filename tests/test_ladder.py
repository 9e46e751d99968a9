"""Every case against transformers: the Torch definition, then its bundles."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import edgellm
from edgellm.bundle.folder import open_bundle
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
    on_each_kernel_set,
    reference_logits,
    run_python,
    token_errors,
    token_ids,
    torch_logits,
)

every_case = pytest.mark.parametrize("name", CASES)
QUANTIZED = [(name, p) for name, case in CASES.items() for p in case.precisions if p != "fp32"]

# Their stock operators differ in the last bit between the versions, which in INT4 tips some 8-bit
# activations by a step. That does not show in fp32, nor in INT8, whose activations have 16 bits.
TIPPING = ("retnet", "gpt-neo", "reformer")


def is_quick(name, precision):
    in_every_precision = {"llama-gqa-tied", "mistral", "gemma4-e2b", "mixtral", "jamba"}
    if name in TIPPING and precision == "int8":
        return True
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
    # Only these go through the self-check, whose false alarm would stop a user's export.
    in_int4 = [name for name, precision in QUANTIZED if precision == "int4"]
    in_int4 += [name for name, case in WITH_ENCODERS.items() if case.quantized]
    assert set(map(model_type, in_int4)) == every


@every_case
def test_torch_definition_matches_transformers(name, checkpoint):
    tokens = CASES[name].tokens
    actual = torch_logits(checkpoint(name), token_ids(tokens))
    assert_matches(actual, expected_logits(checkpoint(name), (tokens,)))


@pytest.mark.large
@every_case
def test_every_tensor_moves_the_logits(name, checkpoint):
    source = read_checkpoint(locate(str(checkpoint(name))))
    ids = token_ids(CASES[name].telling)
    before = Reference(source.model, source.weights).logits(ids).numpy()
    torch.manual_seed(0)
    # The final norm undoes the last layer's scalar.
    scalars = [tensor for tensor in tensors(source.model) if tensor.endswith("layer_scalar")]
    for changed in sorted(tensors(source.model).keys() - set(scalars[-1:])):

        def rows(tensor, start, stop, changed=changed):
            values = source.weights.rows(tensor, start, stop)
            return values + 0.3 * torch.randn_like(values).sign() if tensor == changed else values

        after = Reference(source.model, SimpleNamespace(rows=rows)).logits(ids).numpy()
        assert error_of(after, before) > 1e-3, changed


@every_case
def test_fp32_bundle_matches_transformers(name, checkpoint, bundle):
    ids = token_ids(CASES[name].tokens)
    for kernels, model in on_each_kernel_set(bundle(name)):
        assert model.engine.native == (kernels != "0")
        for chunks in chunkings(name):
            actual = bundle_logits(model, ids[: sum(chunks)], chunks)
            assert_matches(actual, expected_logits(checkpoint(name), chunks))
        assert_matches(model.start().feed(ids), expected_logits(checkpoint(name), (len(ids),))[-1])


def torch_on_its_weights(folder, ids):
    """The logits, and what quantizing activations to 8 bits changes in each token."""
    opened = open_bundle(folder)
    stored = read_bundle(opened)
    reference = Reference(stored.model, stored.weights, opened.manifest.kv_dtype)
    logits = reference.logits(ids).numpy()
    noisy = reference.logits(ids, hook=lambda _, x: quantize_activations(x)).numpy()
    return logits, token_errors(noisy, logits)


@pytest.mark.parametrize(("name", "precision"), mostly_large(QUANTIZED, is_quick))
def test_quantized_bundle_matches_torch_on_the_same_weights(name, precision, bundle):
    folder = bundle(name, precision)
    ids = token_ids(CASES[name].tokens)
    expected, activation_noise = torch_on_its_weights(folder, ids)
    # What rounding explains for each token: first, a key or value on a float16 boundary.
    kv_noise = np.full(len(ids), 2e-3)
    if precision.endswith("int8-kv"):
        # The reference quantizes KV too, so only values on a boundary can differ.
        stored = read_bundle(open_bundle(folder))
        exact = Reference(stored.model, stored.weights).logits(ids).numpy()
        kv_noise = token_errors(exact, expected)
    for kernels, model in on_each_kernel_set(folder):
        allowed = kv_noise
        if precision in {"int4", "int5"} or (precision == "int8" and kernels == "0"):
            allowed = kv_noise + 2 * activation_noise
        assert 1e-3 < allowed.mean() < 0.1
        for chunks in [(len(ids),)] if model.manifest.whole_feeds else chunkings(name):
            errors = token_errors(bundle_logits(model, ids, chunks), expected)
            assert errors.max() < allowed.max()
            assert errors.mean() < 0.75 * allowed.mean()


@pytest.mark.parametrize("length", [7, 8, 9, 30])
def test_a_window_of_8_is_the_token_and_the_7_before_it(length, checkpoint, bundle):
    ids = token_ids(length)
    expected = reference_logits(checkpoint("mistral"), ids)
    for _, model in on_each_kernel_set(bundle("mistral")):
        assert_matches(bundle_logits(model, ids), expected)
        assert_matches(bundle_logits(model, ids, [1] * length), expected)


ON_OLDEST = """
import json, pathlib, sys, numpy, onnxruntime, edgellm
from edgellm.runtime.slots import Chunk, Slots
assert (onnxruntime.__version__, numpy.__version__) == ("1.23.2", "1.26.4")
for folder, ids, output in json.loads(pathlib.Path(sys.argv[1]).read_text()):
    model = edgellm.load(folder, threads=1)
    Slots(model.engine, 1).run([Chunk(0, 0, ids[:8], 8, num_logits=0)])
    sequence = model.start()
    parts = [ids[:-20], ids[-20:-10], *([token] for token in ids[-10:])]
    numpy.save(output, numpy.concatenate([sequence.feed(p, all_logits=True) for p in parts]))
assert not {"torch", "transformers", "onnx"} & set(sys.modules)
"""


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.large)])
def test_bundles_run_alike_on_the_oldest_onnxruntime(quick, bundle, kernels, tmp_path):
    oldest = ROOT / "build" / "oldest-runtime"
    needs(oldest.exists(), "the oldest ONNX Runtime, which `make test` installs")
    rows = [(name, "fp32") for name in CASES] + QUANTIZED
    rows = [row for row in rows if is_quick(*row) == quick]
    jobs = [
        (str(bundle(*row)), token_ids(CASES[row[0]].tokens), str(tmp_path / f"{index}.npy"))
        for index, row in enumerate(rows)
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    run_python(ON_OLDEST, tmp_path / "jobs.json", PYTHONPATH=str(oldest))
    for (name, precision), (folder, ids, output) in zip(rows, jobs, strict=True):
        newest = bundle_logits(edgellm.load(folder, threads=1), ids, [len(ids) - 20, 10] + [1] * 10)
        # Each version's MatMulNBits quantizes activations in its own way.
        limit = {"fp32": 1e-4, "fp16": 2e-3}.get(precision, 0.05 if kernels == "0" else 2e-3)
        errors = token_errors(np.load(output), newest)
        if name in TIPPING and precision == "int4":
            assert np.median(errors) < limit, name
            # At worst, each version adds its own quantization noise to a token.
            _, noise = torch_on_its_weights(Path(folder), ids)
            limit = np.minimum(2 * noise.clip(min=np.median(noise)), noise.max())
        assert (errors < limit).all(), (name, precision)
