"""The top of the ladder: real checkpoints from the hub."""

import json
import shutil
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgellm
from edgellm.checkpoints.files import locate
from tests.support import CLI, ROOT, assert_matches, bundle_logits, mostly_large, run_python

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The history of the bicycle begins in 1817, when"


@pytest.fixture
def published(request, once):
    source = request.param
    folder = once(f"{source.replace('/', '-')}-fp32", lambda folder: edgellm.export(source, folder))
    return source, locate(source).folder, folder


@pytest.mark.parametrize(
    "published", mostly_large([SMOL, GPT2, GRANITE], SMOL.__eq__), indirect=True
)
def test_fp32_gives_the_greedy_tokens_of_transformers(published, monkeypatch):
    source, checkpoint, folder = published
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    whole = reference.generate(**prompt, max_new_tokens=64, do_sample=False)[0].tolist()
    expected = whole[prompt.input_ids.shape[1] :]
    assert len(expected) == 64
    with torch.no_grad():
        logits = reference(torch.tensor([whole])).logits[0].numpy()
    del reference

    for kernels in ("1",) if source == GRANITE else ("1", "0"):
        monkeypatch.setenv("EDGELLM_KERNELS", kernels)
        model = edgellm.load(folder)
        reply = model.generate(PROMPT, max_tokens=64, temperature=0)
        assert PROMPT + "".join(reply) == tokenizer.decode(whole)
        assert reply.ids == expected
        assert_matches(bundle_logits(model, whole, [30, 1, len(whole) - 31]), logits)


@pytest.mark.parametrize(
    ("published", "precision"),
    mostly_large(
        [*product([SMOL, GPT2], ["int8", "int4"]), (GRANITE, "int4")],
        lambda source, _: source == SMOL,
    ),
    indirect=["published"],
)
def test_quantized_bundle_fits_its_plan_and_writes_sense(published, precision, tmp_path):
    source, checkpoint, folder = published
    exported = edgellm.quantize(folder, tmp_path / "small", precision, "rtn")
    bench = (
        "bench",
        exported.path,
        "--json",
        "--rounds=1",
        "--prompt-tokens=500",
        "--new-tokens=12",
    )
    measured = json.loads(run_python(CLI, *bench).stdout)
    planned = {o.precision: o.total for o in edgellm.plan(source, "cpu", 512).options}
    # A plan reads no weights, so it cannot know what stays in fp16.
    planned["int8"] += exported.parameters.get("fp16", 0)
    print(source, precision, planned[precision], measured["peak_memory_bytes"])
    assert planned[precision] == pytest.approx(measured["peak_memory_bytes"], rel=0.1)

    model = edgellm.load(exported)
    if source != GPT2:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = model.chat(messages, max_tokens=100)
        assert "Paris" in "".join(reply)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert reply.prompt_ids == expected["input_ids"]
    else:
        assert "".join(model.generate("1, 2, 3, 4, 5,", max_tokens=4)) == " 6, 7,"


@pytest.mark.large
@pytest.mark.parametrize(
    "source",
    [
        SMOL,
        GPT2,
        GRANITE,
        "EleutherAI/gpt-neo-125m",
        "FacebookAI/roberta-base",
        "google/flan-t5-small",
    ],
)
def test_int8_is_close(source, tmp_path):
    exported = edgellm.export(source, tmp_path / "int8", "int8")
    edgellm.testing.assert_drift(exported, max_kl=0.004, chunks=2, blame=False)
    assert bool(exported.kept_in_fp16) == ("gpt" in source)
    shutil.rmtree(exported)


@pytest.mark.large
def test_the_python_example_in_the_docs(tmp_path, monkeypatch, capsys):
    example = (ROOT / "docs" / "usage.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example, names)
    reply = names["reply"]
    assert f"{names['model'].text.decode(reply.ids)} stop" in capsys.readouterr().out
    assert names["logits"].shape == (2, 49152)


@pytest.mark.large
@pytest.mark.parametrize("published", [SMOL], indirect=True)
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_iree_answers_and_drifts_no_more_than_onnx_runtime(published, precision, tmp_path):
    onnx = edgellm.export(published[2], tmp_path / "onnx", precision, "rtn")
    mlir = edgellm.export(onnx, tmp_path / "mlir", format="mlir")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in "".join(edgellm.load(mlir).chat(messages, max_tokens=30))
    ours, theirs = (edgellm.measure_drift(b, chunks=2, blame=False).mean_kl for b in (mlir, onnx))
    assert ours == pytest.approx(theirs, rel=0.05, abs=1e-8)
