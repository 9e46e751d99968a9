"""GPU bundles against Torch: CUDA's on the CPU provider, and WebGPU's on software Vulkan.

Under `make test-gpu`, both run on the real GPU.
"""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.manifest import GRAPH, WEIGHTS
from edgellm.models.reference.runner import Reference
from edgellm.models.weights import tensors
from edgellm.quant.activations import activation_hook
from edgellm.quant.sources import read_bundle
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS, Unavailable
from tests.cases import CASES, GPU_ROWS, SMALL
from tests.devices import idle_cuda
from tests.layerwise import assert_every_layer_matches
from tests.runtime.test_batching import GREEDY, NEW, ScriptedDrafter, letters, read, steps_of
from tests.runtime.test_snapshots import assert_rolls_back
from tests.support import (
    assert_matches,
    bundle_logits,
    edit_tensors,
    error_of,
    mostly_large,
    needs,
    random_model,
    reference_logits,
    run_python,
    state_of,
    token_errors,
    token_ids,
    tool,
)

ON_GPU = bool(os.environ.get("EDGELLM_TEST_GPU"))
every_device = pytest.mark.parametrize("device", ["cuda", "webgpu"])


def load(folder, device, **options):
    provider = "webgpu" if device.startswith("webgpu") else "cuda" if ON_GPU else "cpu"
    if provider == "webgpu" and not ON_GPU:
        tool("vulkan")
    try:
        EXECUTION_PROVIDERS[provider].check()
    except Unavailable as error:
        needs(False, str(error))
    model = edgellm.load(folder, provider, **options)
    assert model.engine.provider == provider
    return model


def assert_matches_its_weights(model, tokens):
    stored = read_bundle(model.bundle)
    ids = token_ids(tokens)
    chunks = [7, 1, 1, 21, 2, tokens - 36, 1, 1, 1, 1]
    expected = Reference(stored.model, stored.weights).logits(ids).numpy()
    runs = [bundle_logits(model, ids), bundle_logits(model, ids, chunks)]
    last = model.start().feed(ids)
    if not (hook := activation_hook(model.manifest, model.engine.kernels)):
        for actual in runs:
            assert_matches(actual, expected)
        assert_matches(last, expected[-1])
        return
    # The hook rounds only a matmul's inputs. Its outputs and attention are rounded too.
    reference = Reference(stored.model, stored.weights, model.manifest.kv_dtype)
    noise = token_errors(reference.logits(ids, hook=hook).numpy(), expected)
    # Noise may send a token to another expert, so only the check of each layer bounds all of those.
    routes = any("experts" in name for name in model.manifest.tensors)
    for actual in runs:
        errors = token_errors(actual, expected)
        assert np.median(errors) < 3 * np.median(noise) + 1e-4
        assert np.quantile(errors, 0.9) < 3 * np.quantile(noise, 0.9) + 2e-3
        assert routes or errors.max() < 3 * noise.max() + 2e-3
    assert error_of(last, expected[-1]) < 3 * noise.max() + 2e-3
    assert_every_layer_matches(model.bundle, model.engine.provider, ids, chunks)


def is_quick(name, precision, device):
    return device == "cuda" or name in {"llama-mha-odd", "gemma4-e2b", "mixtral", "jamba"}


@pytest.mark.parametrize(("name", "precision", "device"), mostly_large(GPU_ROWS, is_quick))
def test_bundle_matches_torch_with_its_state_on_the_device(name, precision, device, bundle):
    model = load(bundle(name, precision, device), device)
    assert_matches_its_weights(model, CASES[name].tokens)
    sequence = model.start()
    sequence.feed([5, 6])
    places = {value.device_name() for value in state_of(sequence).tensors.values()}
    assert places == {model.engine.provider}


@every_device
@pytest.mark.parametrize("name", ["gemma4-e2b", "jamba"])
def test_state_grows_and_restores_and_is_reused(name, device, checkpoint, bundle):
    model, ids = load(bundle(name, "fp32", device), device), token_ids(530)
    expected = reference_logits(checkpoint(name), ids)
    sequence = model.start()
    empty = sequence.snapshot()
    sequence.feed(ids[:255])
    early = sequence.snapshot()
    for at in (255, 256, 257):  # over the first growth
        assert_matches(sequence.feed([ids[at]]), expected[at])
    assert_matches(sequence.feed(ids[258:529]), expected[528])
    late, other = sequence.snapshot(), model.start()
    other.restore(late)
    assert_matches(other.feed(ids[529:]), expected[529])
    sequence.restore(early)
    assert_matches(sequence.feed([ids[255]]), expected[255])
    sequence.restore(empty)
    assert_matches(sequence.feed(ids[:3]), expected[2])

    used = state_of(sequence).tensors
    del sequence
    again = model.start()
    assert state_of(again).tensors is used
    assert_matches(again.feed(ids[:1]), expected[0])


@every_device
def test_rollback_undoes_draft_tokens(device, bundle):
    model = load(bundle("jamba", "fp32", device), device)
    assert_rolls_back(model)


@every_device
def test_threads_may_share_a_model(device, bundle):
    model, ids = load(bundle("jamba", "fp32", device), device), token_ids(12)
    expected = bundle_logits(model, ids)
    with ThreadPoolExecutor(3) as pool:
        for logits in pool.map(lambda _: bundle_logits(model, ids, [9, 1, 1, 1]), range(6)):
            assert_matches(logits, expected)


DURING_CAPTURES = """
import ctypes, gc, sys, time, edgellm
from concurrent.futures import ThreadPoolExecutor

decoder, seq2seq = (edgellm.load(folder, "cuda") for folder in sys.argv[1:])

def disturb():
    for _ in range(3):
        other = edgellm.load(sys.argv[1], "cuda")
        for _ in range(5):
            seq2seq.start([4, 5, 6])
        time.sleep(0.01)
        del other
        gc.collect()

with ThreadPoolExecutor(1) as pool:
    disturbing, sequences = pool.submit(disturb), []
    while not disturbing.done():
        sequences.append(decoder.start())  # it has new buffers, so it captures
        sequences[-1].feed([1])
    disturbing.result()
if hasattr(driver := ctypes.CDLL("libcuda.so.1"), "waits_in_capture"):
    assert ctypes.c_int.in_dll(driver, "waits_in_capture").value == 0
"""


def test_other_threads_may_load_use_and_drop_models_while_a_cuda_graph_is_captured(bundle):
    variables = {"IDLE_ZEROS": "1", "IDLE_CAPTURE_MS": "30"}
    variables |= {} if ON_GPU else idle_cuda.environment(idle_cuda.VERSIONS[-1])
    folders = bundle("llama-gqa-tied", "int4", "cuda"), bundle("t5", "int8", "cuda")
    run_python(DURING_CAPTURES, *folders, **variables)


def assert_is_a_cold_reply(model, reply):
    """By its log probabilities, since in 16 bits a near tie may fall either way."""
    fed = bundle_logits(model, reply.prompt_ids + reply.ids)[len(reply.prompt_ids) - 1 : -1]
    logprobs = torch.from_numpy(fed).log_softmax(1)[range(len(fed)), reply.ids]
    tolerance = 2e-4 if model.manifest.activations == "fp32" else 0.02
    np.testing.assert_allclose([t.logprob for t in reply.tokens], logprobs, atol=tolerance)


# Fused attention, ring buffers, and a recurrence.
every_state = pytest.mark.parametrize(
    ("name", "precision"), [("llama-gqa-tied", "int4"), ("gemma4-e2b", "fp32"), ("jamba", "fp32")]
)


@every_state
def test_cuda_bundles_reuse_prefixes_and_take_turns(name, precision, bundle):
    model, long = load(bundle(name, precision, "cuda"), "cuda", slots=2), letters(600)
    replies = [read(model.generate(prompt, **GREEDY)) for prompt in (long, long + "uvw")]
    assert replies[1].reused_tokens >= 580
    prompts = (long[:590] + "u", "cd", letters(40, 1))
    together = [model.generate(prompt, **GREEDY) for prompt in prompts]
    with ThreadPoolExecutor(len(together)) as pool:
        replies += pool.map(read, together)
    for reply in replies:
        assert_is_a_cold_reply(model, reply)


@every_state
def test_cuda_bundles_speculate(name, precision, bundle, monkeypatch):
    folder, prompt = bundle(name, precision, "cuda"), letters(245)  # the state grows in the reply
    model = load(folder, "cuda", draft=folder, cache_bytes=0)
    drafted = read(model.generate(prompt, **GREEDY))
    monkeypatch.setattr(
        model, "_drafter", lambda: ScriptedDrafter(drafted.prompt_ids + drafted.ids)
    )
    steps = steps_of(model)
    scripted = read(model.generate(prompt, **GREEDY))
    assert len(steps) < NEW
    for reply in (drafted, scripted):
        assert_is_a_cold_reply(model, reply)


def test_cuda_graphs_avoid_the_slow_cases_of_stock_operators(bundle):
    graph = ir.load(bundle("gemma4-e2b", "int4", "cuda") / GRAPH).graph
    outputs = [node.attributes["N"].as_int() for node in graph if node.op_type == "MatMulNBits"]
    assert max(outputs) > 300 and not any(count % 8 for count in outputs)
    offsets = [node.inputs[1].producer().inputs[1] for node in graph if node.op_type == "ScatterND"]
    assert {offset.const_value.shape[-1] for offset in offsets} == {4}, "an index for each value"


@pytest.mark.parametrize("device", ["cuda", "webgpu-fp16"])
@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_a_residual_past_float16_stays_finite_and_close(precision, device, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "source")
    loud = "layers.0.mlp.down_proj.weight"
    edit_tensors(source, lambda t: t[f"model.{loud}"].mul_(5e4))
    model = load(edgellm.export(source, tmp_path / "out", precision, "rtn", device=device), device)
    narrow = model.manifest.fp16_products
    assert loud not in narrow and "layers.1.mlp.down_proj.weight" in narrow
    ids, stored, peaks = token_ids(40), read_bundle(model.bundle), []
    with stored.model.tapped(lambda x, _: peaks.append(x.abs().max()) or x):
        quantized = Reference(stored.model, stored.weights).logits(ids).numpy()
    assert max(peaks) > 1e5
    expected = reference_logits(source, ids) if precision == "fp16" else quantized
    assert error_of(bundle_logits(model, ids), expected) < 0.01


def test_webgpu_matmuls_at_sizes_that_take_its_tiled_shaders(tmp_path):
    config = SMALL | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config |= {"num_local_experts": 2, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    random_model("mixtral", config).save_pretrained(tmp_path / "source")
    exported = edgellm.export(tmp_path / "source", tmp_path / "out", "int4", "rtn", device="webgpu")
    model, ids = load(exported, "webgpu"), token_ids(80)
    assert not model.manifest.ops
    # QMoE quantizes its activations to 8 bits at these sizes.
    assert (
        error_of(bundle_logits(model, ids), bundle_logits(edgellm.load(exported, "cpu"), ids))
        < 0.05
    )


@pytest.mark.parametrize("name", ["jamba", "llama-mha-odd"])
def test_a_rebuild_keeps_the_quantized_weights_without_the_source(name, bundle, tmp_path):
    first, second = bundle(name, "int5"), bundle(name, "int5", "cuda")
    back = edgellm.quantize(second, tmp_path / "back", device="cpu")
    assert (back.precision, back.provider, back.calibration) == ("int4", "cpu", None)
    stored = [read_bundle(edgellm.load(folder, "cpu").bundle) for folder in (first, second, back)]
    for tensor, value in tensors(stored[0].model).items():
        rows = [source.weights.rows(tensor, 0, len(value)) for source in stored]
        assert torch.equal(rows[0], rows[1]) and torch.equal(rows[0], rows[2])
    with pytest.raises(EdgellmError, match="already int4"):
        edgellm.export(first, tmp_path / "wider", "int8", device="cuda")


def test_calibration_for_a_gpu_uses_only_bit_widths_that_it_has(
    checkpoint, bundle, short_calibration, tmp_path
):
    exported = edgellm.quantize(checkpoint("llama-gqa-tied"), tmp_path / "out", device="cuda")
    assert exported.parameters.keys() == {"fp32", "int4", "int8"}
    assert exported.weight_bytes <= (bundle(precision="int4") / WEIGHTS).stat().st_size


@every_device
def test_drift_blames_on_the_chosen_provider(device, bundle):
    model = load(bundle("gemma4-e2b", "int4", device), device)
    drift = edgellm.measure_drift(model.bundle.folder, chunks=1, provider=model.engine.provider)
    assert drift.provider == model.engine.provider
    export, weights = (sum(getattr(b, key) for b in drift.blame) for key in ("export", "weights"))
    assert export < weights / 100


def test_a_profile_file_sets_the_activations_and_the_oldest_runtime(checkpoint, tmp_path):
    profile = {"name": "mine", "provider": "cuda", "activations": "fp32", "onnxruntime": "9.1"}
    (tmp_path / "mine.json").write_text(json.dumps(profile))
    source, device = checkpoint("llama-gqa-tied"), tmp_path / "mine.json"
    with pytest.raises(EdgellmError, match=r"needs ONNX Runtime 9\.1 or later"):
        edgellm.export(source, tmp_path / "out", "int8", device=device)
    with pytest.raises(EdgellmError, match="activations' type, fp32, and cannot be int8"):
        edgellm.export(source, tmp_path / "out", "int8", kv_cache="int8", device=device)
