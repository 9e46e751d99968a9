"""The top of the ladder: real checkpoints from the hub."""

import json
import shutil
from math import prod
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import edgellm
from edgellm.bundle.folder import open_bundle
from edgellm.checkpoints.files import locate
from tests.support import (
    CLI,
    ROOT,
    assert_matches,
    bundle_logits,
    needs_gigabytes,
    reference_logits,
    run_python,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The history of the bicycle begins in 1817, when"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def assert_gives_the_greedy_tokens_of_transformers(source, folder, kernel_sets=("1", "0")):
    checkpoint = locate(source).folder
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.encode(PROMPT)
    expected = None
    for kernels in kernel_sets:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGELLM_KERNELS", kernels)
            model = edgellm.load(folder, threads=1)
        reply = model.generate(PROMPT, max_tokens=64, temperature=0)
        text = "".join(reply)
        whole = prompt + reply.ids
        if expected is None:
            # A reply is greedy if each token is the likeliest after those before it.
            # One pass shows that, and costs far less than 64 steps of `generate`.
            expected = reference_logits(checkpoint, whole)
        assert len(reply.ids) == 64
        assert reply.ids == expected[len(prompt) - 1 : -1].argmax(1).tolist()
        assert PROMPT + text == tokenizer.decode(whole)
        assert_matches(bundle_logits(model, whole, [30, 1, len(whole) - 31]), expected)


def assert_fits_its_plan_and_writes_sense(source, folder):
    model = edgellm.load(folder, threads=1)
    options = ("--json", "--rounds=1", "--prompt-tokens=500", "--new-tokens=12")
    measured = json.loads(run_python(CLI, "bench", Path(folder), *options).stdout)
    planned = {o.precision: o.total for o in edgellm.plan(source, "cpu", 512).options}
    # A plan reads no weights, so it cannot know what stays in fp16.
    planned["int8"] += sum(prod(t.shape) for t in in_fp16(model.manifest))
    expected = pytest.approx(measured["peak_memory_bytes"], rel=0.1)
    assert planned[model.manifest.precision] == expected

    if source == GPT2:
        assert "".join(model.generate("1, 2, 3, 4, 5,", max_tokens=4)) == " 6, 7,"
        return
    reply = model.chat(QUESTION, max_tokens=100)
    assert "Paris" in "".join(reply)
    tokenizer = AutoTokenizer.from_pretrained(locate(source).folder)
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert reply.prompt_ids == expected["input_ids"]


def in_fp16(manifest):
    return [tensor for tensor in manifest.tensors.values() if tensor.format == "fp16"]


def assert_int8_is_close(source, folder):
    edgellm.testing.assert_drift(folder, max_kl=0.004, chunks=2, blame=False, threads=1)
    assert bool(in_fp16(open_bundle(Path(folder)).manifest)) == ("gpt" in source)


def test_smol_in_fp32(published):
    assert_gives_the_greedy_tokens_of_transformers(SMOL, published(SMOL))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_smol_quantized(precision, published):
    assert_fits_its_plan_and_writes_sense(SMOL, published(SMOL, precision))


@pytest.mark.large
def test_smol_stays_close_in_int8(published):
    assert_int8_is_close(SMOL, published(SMOL, "int8"))


@needs_gigabytes
def test_gpt2(scratch):
    floats = edgellm.export(GPT2, scratch / "fp32")
    assert_gives_the_greedy_tokens_of_transformers(GPT2, floats)
    for precision in ("int8", "int4"):
        quantized = edgellm.quantize(floats, scratch / precision, precision, "rtn")
        assert_fits_its_plan_and_writes_sense(GPT2, quantized)
    assert_int8_is_close(GPT2, scratch / "int8")


@needs_gigabytes
def test_granite_moe(scratch):
    folder = scratch / "bundle"
    # Its weights have 16 bits in the checkpoint, so fp16 meets fp32's limit on half of the disk.
    edgellm.export(GRANITE, folder, "fp16", kv_cache="fp32")
    assert_gives_the_greedy_tokens_of_transformers(GRANITE, folder, kernel_sets=["1"])
    shutil.rmtree(folder)
    assert_fits_its_plan_and_writes_sense(GRANITE, edgellm.export(GRANITE, folder, "int4", "rtn"))
    assert_int8_is_close(GRANITE, edgellm.export(GRANITE, folder, "int8"))


@needs_gigabytes
@pytest.mark.parametrize(
    "source", ["EleutherAI/gpt-neo-125m", "FacebookAI/roberta-base", "google/flan-t5-small"]
)
def test_other_models_stay_close_in_int8(source, scratch):
    assert_int8_is_close(source, edgellm.export(source, scratch / "int8", "int8"))


@pytest.mark.large
def test_the_python_example_in_the_docs(scratch, monkeypatch, capsys):
    example = (ROOT / "docs" / "usage.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(scratch)
    names = {}
    exec(example, names)
    reply = names["reply"]
    assert f"{names['model'].text.decode(reply.ids)} stop" in capsys.readouterr().out
    assert names["logits"].shape == (2, 49152)


@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_iree_answers_and_drifts_no_more_than_onnx_runtime(precision, published, scratch):
    onnx = published(SMOL, precision)
    mlir = edgellm.export(onnx, scratch / "mlir", format="mlir")
    assert "Paris" in "".join(edgellm.load(mlir, threads=1).chat(QUESTION, max_tokens=30))
    options = {"chunks": 2, "blame": False, "threads": 1}
    ours, theirs = (edgellm.measure_drift(folder, **options).mean_kl for folder in (mlir, onnx))
    assert ours == pytest.approx(theirs, rel=0.05, abs=1e-8)
