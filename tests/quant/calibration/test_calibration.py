import json
import signal

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import edgellm
from edgellm import EdgellmError
from edgellm.analysis.drift.passages import default_text
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.formats import FORMATS, quantized_formats
from edgellm.data.files import read_documents
from edgellm.exporters.recipe import parse_size
from edgellm.models.reference.runner import Reference
from edgellm.models.reference.streaming import WeightProvider
from edgellm.quant.blocks import round_to_nearest
from edgellm.quant.calibration import calibrate, passages
from edgellm.quant.calibration.layerwise import run_layerwise
from edgellm.quant.calibration.sensitivity import measure_sensitivity
from edgellm.quant.gptq import Factored, gptq_quantize
from edgellm.quant.sources import read_bundle, read_model
from tests.cases import CASES, MIXTURE
from tests.support import (
    bundle_logits,
    edit_tensors,
    mostly_large,
    random_model,
    reference_logits,
    run_python,
    token_ids,
)

# The first case of each family that has an INT4 bundle.
FAMILIES = {c.model_type: n for n, c in reversed(CASES.items()) if "int4" in c.precisions}
INT4 = FORMATS["int4"]
QUICK = {"llama-gqa-tied", "gpt2", "gemma4-e2b", "mixtral", "jamba"}


@pytest.fixture
def short(monkeypatch):
    """Tiny models need little text."""
    monkeypatch.setattr(passages, "PASSAGE_TOKENS", 64)
    monkeypatch.setattr(passages, "LEAST_TOKENS", 1024)
    monkeypatch.setattr(passages, "MOST_TOKENS", 1024)


def kl(actual, expected):
    ours, theirs = (torch.as_tensor(x).double().log_softmax(1) for x in (actual, expected))
    return float((theirs.exp() * (theirs - ours)).sum(1).mean())


def drift(folder, source):
    """On text like the calibration's, which it did not see."""
    model = edgellm.load(folder)
    ids = token_ids(400)
    if (model.bundle.folder / "tokenizer.json").exists():
        ids = model.text.encode(default_text())[:400]
    return kl(bundle_logits(model, ids), reference_logits(source, ids))


@pytest.mark.parametrize("name", mostly_large(FAMILIES.values(), QUICK.__contains__))
def test_the_default_beats_rtn_in_no_more_bytes(name, checkpoint, bundle, short, tmp_path):
    exported, plain = edgellm.quantize(checkpoint(name), tmp_path / "out"), bundle(name, "int4")
    assert exported.method == "gptq"
    assert exported.weight_bytes <= (plain / "weights.bin").stat().st_size
    assert drift(exported, checkpoint(name)) < drift(plain, checkpoint(name))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("format", quantized_formats("tiles"), ids=lambda format: format.name)
@pytest.mark.parametrize("columns", [64, 72, 200])
def test_gptq_lowers_the_error_of_the_outputs(format, columns):
    torch.manual_seed(0)
    weight, mixing = torch.randn(50, columns), torch.randn(columns // 4, columns)
    seen, unseen = (
        torch.randn(2000, columns // 4) @ mixing + torch.randn(2000, columns) for _ in "ab"
    )
    seen[:, 3] = unseen[:, 3] = weight[7] = 0
    quantized = gptq_quantize(weight, format, Factored.of(seen.T @ seen / len(seen)))
    errors = [
        unseen @ (r.values(columns) - weight).T
        for r in (quantized, round_to_nearest(weight, format))
    ]
    assert errors[0].square().sum() < 0.5 * errors[1].square().sum()
    assert not quantized.values(columns)[7].any()


def test_a_matrix_whose_inputs_were_all_zero_is_quantized_as_well_as_by_rtn():
    weight = torch.randn(20, 64, generator=torch.Generator().manual_seed(0))
    quantized = gptq_quantize(weight, INT4, Factored.of(torch.zeros(64, 64)))
    assert (quantized.values(64) - weight).norm() < (
        round_to_nearest(weight, INT4).values(64) - weight
    ).norm()


def test_sensitivity_predicts_the_kl_of_quantizing_each_matrix(checkpoint, tmp_path):
    source_model = read_model(str(checkpoint("llama-mha-odd")))
    texts = np.reshape(token_ids(1024), (16, 64)).tolist()
    costs = measure_sensitivity(
        WeightProvider(source_model.model, source_model.weights), texts, tmp_path
    ).costs
    exact = Reference(source_model.model, source_model.weights)
    expected = torch.cat([exact.logits(ids) for ids in texts[:4]])
    for name, cost in costs.items():

        class OneQuantized:
            def rows(self, tensor, start, stop, name=name):
                rows = source_model.weights.rows(tensor, start, stop)
                return (
                    round_to_nearest(rows, INT4).values(rows.shape[1]) if tensor == name else rows
                )

        quantized = Reference(source_model.model, OneQuantized())
        measured = kl(torch.cat([quantized.logits(ids) for ids in texts[:4]]), expected)
        # The cost is after GPTQ, which removes a part.
        assert 0.15 < cost / measured < 1.3, name


def test_an_expert_that_no_token_chooses_is_calibrated_too(short, tmp_path):
    model = random_model("mixtral", MIXTURE | {"num_hidden_layers": 1})
    router = model.model.layers[0].mlp.gate.weight.data
    # One of each opposite pair always scores above zero.
    router[:] = torch.stack([router[0], -router[0], router[1], -router[1], *torch.zeros(2, 64)])
    model.save_pretrained(tmp_path / "source")
    source_model = read_model(str(tmp_path / "source"))
    seen = []
    run_layerwise(
        WeightProvider(source_model.model, source_model.weights), [token_ids(200)], seen.append
    )
    idle = [inputs for inputs in seen if "experts.down" in inputs.rows.name][5]
    assert len(idle.x) == 64

    bundle = open_bundle(tmp_path / edgellm.quantize(tmp_path / "source", tmp_path / "out").path)
    rows = (idle.rows.name, idle.rows.first, idle.rows.end)
    weight = source_model.weights.rows(*rows)
    error = read_bundle(bundle).weights.rows(*rows) - weight
    assert (idle.x @ error.T).norm() < 0.15 * (idle.x @ weight.T).norm()
    assert error.norm() < 0.25 * weight.norm()


def test_a_larger_limit_is_used_and_lowers_the_drift(
    checkpoint, bundle, short, tmp_path, monkeypatch
):
    source = checkpoint("llama-mha-odd")
    rtn = sum(path.stat().st_size for path in bundle("llama-mha-odd", "int4").iterdir())
    folders = [tmp_path / "smaller", tmp_path / "larger"]
    for folder, limit in zip(folders, (rtn + 30_000, rtn + 70_000), strict=True):
        exported = edgellm.quantize(source, folder, max_size=limit)
        size = sum(path.stat().st_size for path in folder.iterdir())
        assert limit - 25_000 < size == exported.folder_bytes <= limit
    for kernels in ("1", "portable", "0"):
        monkeypatch.setenv("EDGELLM_KERNELS", kernels)
        smaller, larger = (drift(folder, source) for folder in folders)
        assert larger < 0.7 * smaller, kernels


def test_the_matrix_that_matters_is_widened_first(own_checkpoint, short, tmp_path):
    def shrink(tensors):
        for name in ("0.mlp.down_proj", "0.self_attn.o_proj", "1.self_attn.o_proj"):
            tensors[f"model.layers.{name}.weight"].mul_(0.01)

    edit_tensors(own_checkpoint, shrink)
    edgellm.quantize(own_checkpoint, tmp_path / "out")
    formats = {n: t.format for n, t in open_bundle(tmp_path / "out").manifest.tensors.items()}
    assert (
        formats["layers.1.mlp.down_proj.weight"]
        != formats["layers.0.mlp.down_proj.weight"]
        == "int4"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "1kB"}, r"takes [\d,]+ bytes with every matrix at its narrowest"),
        ({"max_size": "big"}, "not a size"),
        ({"max_size": "1GB", "method": "rtn"}, "method gptq"),
        ({"max_size": "1GB", "precision": "int8"}, "precision int4"),
        ({"calibration": "a.txt", "method": "rtn"}, "reads no calibration"),
        ({"calibration": "absent.txt"}, "Cannot read absent.txt"),
        ({"precision": "fp16", "method": "gptq"}, "need no calibration"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(options, message, checkpoint, tmp_path):
    with pytest.raises(EdgellmError, match=message):
        edgellm.export(
            checkpoint("llama-gqa-tied"), tmp_path / "out", **{"precision": "int4"} | options
        )
    assert list(tmp_path.iterdir()) == []


def test_sizes():
    forms = ("220MB", "220 mb", "0.22GB", "220M", "220000000", "1.5KiB")
    assert [parse_size(size) for size in forms] == [220_000_000] * 5 + [1536]


def test_a_damaged_checkpoint_is_named(own_checkpoint, short, tmp_path):
    edit_tensors(
        own_checkpoint, lambda t: t["model.layers.1.mlp.up_proj.weight"][0].fill_(torch.nan)
    )
    with pytest.raises(EdgellmError, match=r"layers\.1\.mlp\.gate_up_proj\.weight holds NaN"):
        edgellm.quantize(own_checkpoint, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [own_checkpoint]


def test_a_folder_that_is_not_ours_is_left_alone(checkpoint, tmp_path):
    (tmp_path / ".out.calibration").mkdir()
    (notes := tmp_path / ".out.calibration" / "notes.txt").touch()
    with pytest.raises(EdgellmError, match="is in the way"):
        edgellm.quantize(checkpoint("llama-gqa-tied"), tmp_path / "out")
    edgellm.export(checkpoint("llama-gqa-tied"), tmp_path / "out")
    assert notes.exists()


KILLED = """
import os, signal, sys, torch, edgellm
from edgellm.quant.calibration import calibrate, passages
torch.set_num_threads(int(sys.argv[3]))
passages.PASSAGE_TOKENS, passages.LEAST_TOKENS, passages.MOST_TOKENS = 64, 1024, 1024
calibrate._SECONDS_BETWEEN_SAVES, write, calls = 0, calibrate.write_blocks, []
def dying(*arguments):
    write(*arguments)
    calls.append(1)
    if len(calls) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
calibrate.write_blocks = dying
edgellm.quantize(*sys.argv[1:3])
"""


def test_a_killed_run_resumes_to_the_same_bundle(checkpoint, short, tmp_path, monkeypatch):
    source, written, write = checkpoint("mixtral"), [], calibrate.write_blocks
    monkeypatch.setattr(calibrate, "write_blocks", lambda *a: (written.append(a[1]), write(*a)))
    whole = edgellm.quantize(source, tmp_path / "whole")
    writes = len(written)

    done = run_python(KILLED, source, tmp_path / "out", torch.get_num_threads(), check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    monkeypatch.setattr(calibrate, "measure_sensitivity", None)
    resumed = edgellm.quantize(source, tmp_path / "out")
    assert (whole.calibration.resumed, resumed.calibration.resumed) == (False, True)
    assert len(written) == 2 * writes - 9
    assert open_bundle(tmp_path / "out").manifest == open_bundle(tmp_path / "whole").manifest
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_the_work_of_another_job_is_never_used(own_checkpoint, short, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("edgellm.exporters.targets.base.check_bundle", interrupt)
        edgellm.quantize(own_checkpoint, tmp_path / "out")
    edit_tensors(own_checkpoint, lambda t: t["model.layers.0.mlp.up_proj.weight"].neg_())
    exported = edgellm.quantize(own_checkpoint, tmp_path / "out")
    assert not exported.calibration.resumed
    assert drift(exported, own_checkpoint) < 0.02


CHAT = [{"role": "user", "content": "thé\u2028b"}, {"role": "assistant", "content": "a"}]


def test_calibration_files_as_people_save_them(checkpoint, tmp_path):
    path = tmp_path / "chats.JSONL"
    records = [{"messages": CHAT, "id": 1}, CHAT, {"text": "the"}]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    path.write_text(lines + "\n", "utf-8-sig", newline="\r\n")
    documents = read_documents(path)

    source_model = read_model(str(checkpoint("llama-gqa-tied")))
    few, many = (passages.choose_passages(source_model, documents * n) for n in (1, 2000))
    assert (few.origin, many.origin) == ("your text and the built-in one", "your text")
    assert passages.LEAST_TOKENS <= few.tokens <= passages.MOST_TOKENS >= many.tokens
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama-gqa-tied"))
    chat, text = tokenizer.apply_chat_template(CHAT)["input_ids"], tokenizer.encode("the\n\n")[1:]
    assert few.ids[0] == chat + chat + text


def test_the_users_text_changes_the_weights(checkpoint, short, tmp_path):
    source = checkpoint("llama-gqa-tied")
    (tmp_path / "own.txt").write_text("0123456789 +-*/" * 200)
    custom = edgellm.export(source, tmp_path / "own", "int8", calibration=tmp_path / "own.txt")
    usual = edgellm.export(source, tmp_path / "usual", "int8", "gptq")
    assert (custom.calibration.text, usual.calibration.text) == ("your text", "the built-in text")
    assert len({(tmp_path / name / "weights.bin").read_bytes() for name in ("own", "usual")}) == 2
