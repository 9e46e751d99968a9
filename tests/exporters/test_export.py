import shutil

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import edgellm
from edgellm import system
from tests.cases import SMALL
from tests.support import (
    CLI,
    ROOT,
    bundle_logits,
    edit_tensors,
    error_of,
    needs_gigabytes,
    random_model,
    reference_logits,
    run_python,
    token_errors,
    token_ids,
)

# Prints the peak of anonymous memory. Mapped files do not count, since the system can drop them.
EXPORT = """
import sys, threading, time, edgellm
from edgellm import system
peak = 0
def watch():
    global peak
    while True:
        peak = max(peak, system.anonymous_memory())
        time.sleep(0.002)
threading.Thread(target=watch, daemon=True).start()
edgellm.export(*sys.argv[1:])
print(peak)
"""
on_linux = pytest.mark.skipif(not system.IS_LINUX, reason="only Linux counts mapped pages apart")


def test_a_target_refuses_an_option_before_torch_is_imported(tmp_path):
    code = """
import sys, edgellm, pytest
for options, message in [
    ({"format": "optimum", "device": "cuda"}, "Leave out --device"),
    ({"format": "optimum", "kv_cache": "fp16"}, "Leave out --kv-cache"),
    ({"device": "webgpu", "kv_cache": "int8"}, "Leave out --kv-cache"),
    ({"dialect": "torch"}, "Only MLIR has a dialect"),
    ({"format": "gguf"}, "gguf"),
]:
    with pytest.raises(edgellm.EdgellmError, match=message):
        edgellm.export("model", sys.argv[1], **options)
assert "torch" not in sys.modules"""
    run_python(code, tmp_path / "out")


def test_the_graph_is_valid_onnx_with_no_weights_or_paths_inside(bundle):
    path = bundle(precision="int4") / "model.onnx"
    onnx.checker.check_model(path)
    initializers = onnx.load(path, load_external_data=False).graph.initializer
    assert all(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in initializers)
    assert str(ROOT).encode() not in path.read_bytes()


@pytest.mark.parametrize("precision", ["fp16", "int4"])
@pytest.mark.parametrize(
    ("name", "loud"),
    [("llama-gqa-tied", "mlp.down_proj"), ("gemma3", "post_feedforward_layernorm")],
)
def test_a_residual_past_the_range_of_fp16(
    name, loud, precision, bundle, checkpoint, tmp_path, monkeypatch
):
    """It drifts no more than the same model does with an ordinary residual."""
    source = shutil.copytree(checkpoint(name), tmp_path / "source")
    ids = token_ids(60)

    def drift(folder, expected):
        return token_errors(bundle_logits(edgellm.load(folder), ids), expected).mean()

    ordinary = drift(bundle(name, precision), reference_logits(source, ids))
    edit_tensors(
        source,
        lambda t: t[f"model.layers.0.{loud}.weight"].mul_(1e5 if "norm" in loud else 5e4),
    )
    model = AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():
        expected = model(torch.tensor([ids]), output_hidden_states=True)
    assert expected.hidden_states[1].abs().max() > 1e5

    exported = edgellm.export(source, tmp_path / "out", precision, "rtn")
    for kernels in ("1", "0"):
        monkeypatch.setenv("EDGELLM_KERNELS", kernels)
        assert drift(exported, expected.logits[0].numpy()) < 1.5 * ordinary


@pytest.fixture(scope="module")
def wide_checkpoints(tmp_path_factory):
    """By their count of layers."""
    config = SMALL | {"hidden_size": 1024, "intermediate_size": 2048}
    folder = tmp_path_factory.mktemp("wide")
    sources = {layers: folder / str(layers) for layers in (4, 16)}
    for layers, source in sources.items():
        random_model("llama", config | {"num_hidden_layers": layers}).save_pretrained(source)
    yield sources
    shutil.rmtree(folder)


@pytest.mark.large
@on_linux
@pytest.mark.parametrize(("precision", "kernels"), [("int4", "1"), ("fp32", "1"), ("fp32", "0")])
def test_export_memory_does_not_grow_with_the_layers(precision, kernels, wide_checkpoints, scratch):
    peaks = {}
    for layers, source in wide_checkpoints.items():
        done = run_python(
            EXPORT, source, scratch / "out", precision, "rtn", EDGELLM_KERNELS=kernels
        )
        peaks[layers] = int(done.stdout)
    # The twelve more layers are 450 MB in the checkpoint, and 64 MB in INT4.
    assert peaks[16] - peaks[4] < (45e6 if precision == "int4" else 110e6)


@pytest.mark.large
@on_linux
def test_calibration_memory_does_not_grow_with_the_layers(scratch):
    config = SMALL | {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    peaks = {}
    for layers in (2, 10):
        source = scratch / f"source-{layers}"
        random_model("llama", config | {"num_hidden_layers": layers}).save_pretrained(source)
        done = run_python(EXPORT, source, scratch / "out", "int4", OMP_NUM_THREADS="1")
        peaks[layers] = int(done.stdout)
    # To keep only the KV of the eight more layers would take 270 MB.
    assert peaks[10] - peaks[2] < 100e6


@needs_gigabytes
def test_a_tensor_past_the_protobuf_limit(scratch):
    rows, width = 540_000, 1024
    config = SMALL | {"hidden_size": width, "num_hidden_layers": 1, "tie_word_embeddings": True}
    model = random_model("llama", config)
    model.config.vocab_size = rows
    model.config.save_pretrained(scratch / "source")
    content = {k: v for k, v in model.state_dict().items() if k != "lm_head.weight"}
    content["model.embed_tokens.weight"] = model.lm_head.weight.detach().repeat(rows // 300, 1)
    save_file(content, scratch / "source" / "model.safetensors")
    del content

    floats = edgellm.export(scratch / "source", scratch / "fp32")
    assert floats.weight_bytes > 2.2e9
    small = edgellm.quantize(floats, scratch / "int8", "int8")
    expected = model(torch.tensor([[299, 7]])).logits[0, -1].detach().numpy()
    for exported, limit in ((floats, 1e-4), (small, 0.05)):
        logits = edgellm.load(exported).start().feed([rows - 1, 7])
        assert error_of(logits, np.tile(expected, rows // 300)) < limit


def test_the_tests_shared_captures_give_the_graph_of_a_fresh_export(checkpoint, bundle, tmp_path):
    fresh = tmp_path / "fresh"
    run_python(CLI, "export", checkpoint("jamba"), "-o", fresh)
    graphs = [
        onnx.load(folder / "model.onnx", load_external_data=False).graph
        for folder in (fresh, bundle("jamba"))
    ]
    assert graphs[0] == graphs[1]
