"""Every encoder and encoder-decoder against transformers: its definition, then its bundles."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from edgellm.bundle.steps import packed_texts
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.models.reference.runner import Reference
from edgellm.models.weights import tensors
from edgellm.quant.activations import activation_hook
from edgellm.quant.sources import read_bundle
from tests.devices.test_gpu_bundles import load
from tests.encoder_cases import SEQ2SEQ, WITH_ENCODERS
from tests.support import (
    assert_matches,
    error_of,
    on_each_kernel_set,
    other_reference,
    pieces,
    token_errors,
    token_ids,
)

every_case = pytest.mark.parametrize("name", WITH_ENCODERS)
QUANTIZED = [name for name, case in WITH_ENCODERS.items() if case.quantized]
# Past a span of the kernel and every bucket, and down to one token. RoBERTa's padding id is 1.
TEXTS = [token_ids(150), [0, 1, 7, 1, *token_ids(9)], [5]]
SOURCE = token_ids(140)[::-1]
TARGET = token_ids(270)
HEAD_OUTPUTS = ("logits", "last_hidden_state", "pooler_output")


def step_of(encoding):
    step = packed_texts(TEXTS, encoding.padding_id)
    step["types"] = step["ids"] % max(encoding.types, 1)
    return step | {"wanted": np.arange(len(step["ids"]))}


def joined(outputs, hidden):
    return np.concatenate([outputs, hidden], axis=1)


@functools.cache
@torch.no_grad()
def expected_of(name, folder, chunks=(270,)):
    """For an encoder: which rows of its head's outputs are known, those, and its hidden states."""
    if WITH_ENCODERS[name].architecture.islower():
        model = other_reference(folder)
        outputs, states = zip(*(model.encode(torch.tensor(text)) for text in TEXTS), strict=True)
        return slice(None), torch.cat(outputs).numpy(), torch.cat(states).numpy()
    model = getattr(transformers, WITH_ENCODERS[name].architecture).from_pretrained(folder)
    if name in SEQ2SEQ:
        cache, logits = None, []
        for part in pieces(TARGET, chunks):
            given = {"decoder_input_ids": torch.tensor([part]), "cache": cache}
            output = model(torch.tensor([SOURCE]), **given)
            cache = output.cache
            logits.append(output.logits[0])
        return torch.cat(logits).numpy()
    rows, outputs, states, start = [], [], [], 0
    for text in TEXTS:
        ids, types = torch.tensor([text]), getattr(model.config, "type_vocab_size", 0)
        given = {"token_type_ids": ids % types} if types else {}
        result = model(ids, torch.ones_like(ids), output_hidden_states=True, **given)
        states.append(result.hidden_states[-1][0, : len(text)])
        if "start_logits" in result:
            head = torch.stack([result.start_logits[0], result.end_logits[0]], dim=1)
        else:
            head = next(result[key] for key in HEAD_OUTPUTS if key in result)
            head = head[0] if head.ndim == 3 else head
        rows += range(start, start + len(head))
        outputs.append(head)
        start += len(text)
    return rows, torch.cat(outputs).numpy(), torch.cat(states).numpy()


def in_torch(name, reference, encoding, hook=None):
    if name in SEQ2SEQ:
        return reference.logits(TARGET, source=SOURCE, hook=hook).numpy()
    return joined(*reference.encode(step_of(encoding), hook))


def in_bundle(name, model, chunks=(270,)):
    if name in SEQ2SEQ:
        sequence = model.start(SOURCE)
        return np.concatenate([sequence.feed(p, all_logits=True) for p in pieces(TARGET, chunks)])
    return joined(*model.engine.encode(step_of(model.manifest.encoding)))


def assert_matches_transformers(name, folder, actual, chunks=None):
    if name in SEQ2SEQ:  # Switch's experts fill up anew in each call
        chunks = chunks if chunks and name == "switch" else (270,)
        return assert_matches(actual, expected_of(name, folder, chunks))
    rows, outputs, states = expected_of(name, folder)
    assert_matches(actual[:, -states.shape[1] :], states)
    np.testing.assert_allclose(actual[rows, : -states.shape[1]], outputs, atol=1e-4, rtol=1e-4)


def assert_bundle_matches_transformers(name, folder, model):
    for chunks in [(270,), (7, 1, 1, 21, 240), (1,) * 270] if name in SEQ2SEQ else [None]:
        assert_matches_transformers(name, folder, in_bundle(name, model, chunks), chunks)


@every_case
def test_torch_definition_matches_transformers(name, checkpoint):
    source = read_checkpoint(locate(str(checkpoint(name))))
    reference = Reference(source.model, source.weights)
    assert_matches_transformers(
        name, checkpoint(name), in_torch(name, reference, source.text.encoding)
    )


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name, case in WITH_ENCODERS.items() if case.exported])
def test_every_tensor_moves_the_outputs(name, checkpoint):
    source = read_checkpoint(locate(str(checkpoint(name))))
    model, encoding = source.model, source.text.encoding
    before = in_torch(name, Reference(model, source.weights), encoding)
    torch.manual_seed(0)
    for changed in sorted(tensor for tensor in tensors(model) if not tensor.endswith("buckets")):

        def rows(tensor, start, stop, changed=changed):
            values = source.weights.rows(tensor, start, stop)
            return values + 0.3 * torch.randn_like(values).sign() if tensor == changed else values

        after = in_torch(name, Reference(model, SimpleNamespace(rows=rows)), encoding)
        assert error_of(after, before) > 1e-3, changed


@pytest.mark.parametrize("name", [name for name, case in WITH_ENCODERS.items() if case.exported])
def test_fp32_bundle_matches_transformers(name, checkpoint, bundle):
    for _, model in on_each_kernel_set(bundle(name)):
        assert_bundle_matches_transformers(name, checkpoint(name), model)


def assert_match_their_weights(name, models):
    """The models are one bundle on different kernels."""
    manifest = models[0].manifest
    stored = read_bundle(models[0].bundle)
    expected = in_torch(name, Reference(stored.model, stored.weights), manifest.encoding)
    reference = Reference(stored.model, stored.weights, manifest.kv_dtype)
    chunks = (270,) if manifest.whole_feeds else (7, 1, 1, 261)
    for model in models:
        kernels = model.engine.kernels
        hook = activation_hook(manifest, kernels)
        allowed = token_errors(in_torch(name, reference, manifest.encoding, hook), expected)
        errors = token_errors(in_bundle(name, model, chunks), expected)
        assert allowed.mean() < 0.1, kernels
        assert errors.mean() < 3 * allowed.mean() + 1e-4, kernels
        assert errors.max() < 3 * allowed.max() + 1e-3, kernels


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_bundle_matches_torch_on_the_same_weights(name, precision, bundle):
    models = [model for _, model in on_each_kernel_set(bundle(name, precision))]
    assert_match_their_weights(name, models)


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
@pytest.mark.parametrize("name", ["bert-masked", "roberta", "deberta-3", "t5", "bart"])
def test_gpu_bundle_matches_torch_on_the_same_weights(name, device, bundle):
    assert_match_their_weights(name, [load(bundle(name, "int8", device), device)])
