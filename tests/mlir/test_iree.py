"""MLIR bundles through IREE, against the outside references."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors import safe_open

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.manifest import MLIR, PARAMETERS
from edgellm.cli import main
from edgellm.devices import nvidia
from edgellm.exporters.mlir.glue import top
from edgellm.models.reference.runner import Reference
from edgellm.quant.sources import read_bundle
from edgellm.runtime import engine
from edgellm.runtime.backends.iree import program
from edgellm.runtime.backends.iree.compiler import compile_module
from edgellm.runtime.cache import cache
from tests import test_encoder_ladder as encoders
from tests.cases import CASES
from tests.encoder_cases import WITH_ENCODERS, model_type
from tests.mlir.rows import BERT, EVERY_ROW, JAMBA, LLAMA, PACKED, QUICK, VARIED
from tests.runtime.test_snapshots import assert_rolls_back
from tests.support import (
    ROOT,
    assert_matches,
    bundle_logits,
    edit_json,
    error_of,
    mostly_large,
    reference_logits,
    run_python,
    token_errors,
    token_ids,
    tool,
)


def rows(every, quick):
    marked = mostly_large([(row,) for row in every], quick.__contains__)
    return pytest.mark.parametrize("row", marked, ids="-".join)


@pytest.fixture(scope="session")
def module(bundle, checkpoint, once):
    def make(name, precision, dialect, device=None):
        source = checkpoint(name) if precision == "fp32" else bundle(name, precision)
        kv_cache = "int8" if precision.endswith("-kv") else None
        options = {"format": "mlir", "dialect": dialect, "device": device, "kv_cache": kv_cache}
        folder = once(
            f"mlir-{name}-{precision}-{dialect}-{device}",
            lambda out: edgellm.export(source, out, **options),
        )
        edgellm.trust(folder)  # another worker, with another cache, may have made it
        return folder

    return make


@rows(EVERY_ROW, QUICK)
def test_matches_its_reference_in_chunks_and_token_by_token(row, module, checkpoint):
    (name, precision, _), model = row, edgellm.load(module(*row), threads=1)
    assert model.engine.backend.name == "IREE"
    if name in WITH_ENCODERS:
        encoders.assert_bundle_matches_transformers(name, checkpoint(name), model)
        return
    ids = token_ids(CASES[name].tokens)
    if precision == "fp32":
        expected, limit = reference_logits(checkpoint(name), ids), 1e-4
    else:
        # IREE quantizes no activations, so only a key or value on a boundary can differ.
        stored = read_bundle(model.bundle)
        reference = Reference(stored.model, stored.weights, model.manifest.kv_dtype)
        expected, limit = reference.logits(ids).numpy(), 2e-3
        if precision.endswith("-kv"):
            limit = error_of(Reference(stored.model, stored.weights).logits(ids).numpy(), expected)
    for chunks in [(len(ids),), (7, 1, 1, 21, 2, len(ids) - 32), (1,) * len(ids)]:
        assert error_of(bundle_logits(model, ids, chunks), expected) < limit


@rows(VARIED, QUICK)
def test_passes_the_stock_verifier_with_no_weights_in_its_text(row, module):
    text = module(*row) / MLIR
    subprocess.run(
        [Path(sys.executable).with_name("iree-opt"), text], check=True, capture_output=True
    )
    dialects = set(re.findall(r"(?<![%@#\"\w.:])([a-z_]+)\.[a-z_]", text.read_text()))
    if row[2] == "torch":
        assert dialects <= {"torch", "torch_c", "func", "util"}
    else:
        assert dialects <= {
            "linalg",
            "affine",
            "tensor",
            "arith",
            "math",
            "scf",
            "cf",
            "func",
            "util",
            "iree",
            "torch",
        }
        assert "torch.aten" not in text.read_text()
    assert "dense_resource" not in text.read_text()


@rows(VARIED, [LLAMA])
@pytest.mark.parametrize("architecture", ["aarch64", "sm_87"])
def test_compiles_for_an_orins_cpu_and_gpu(row, architecture, module):
    code = compile_module((module(*row) / MLIR).read_bytes(), architecture)
    assert (b"embedded-elf-arm_64" if architecture == "aarch64" else b".target sm_87") in code


@pytest.mark.large
def test_scans_and_experts_are_loops(module):
    assert "torch.prim.Loop" in (module("mamba", "fp32", "torch") / MLIR).read_text()
    assert "scf.for" in (module("mixtral", "fp32", "linalg") / MLIR).read_text()


def test_only_the_chosen_experts_are_computed(module, tmp_path):
    """One token chooses two of four. Were the others multiplied, their NaN would show."""
    folder = shutil.copytree(module(*JAMBA), tmp_path / "bundle")
    model, harmless = edgellm.load(folder, threads=1), 0
    expected, stored = model.start().feed([5]), model.manifest.tensors
    stack = stored["layers.0.feed_forward.experts.down_proj.weight"]
    experts = np.memmap(folder / PARAMETERS, np.float32, "r+", stack.offset, stack.shape)
    for expert in np.split(experts, 4):
        kept, expert[:] = expert.copy(), np.nan
        engine = type(model.engine)(dataclasses.replace(model.bundle, verified={}), "cpu", 1)
        try:
            harmless += np.array_equal(type(model.start())(engine).feed([5]), expected)
        except EdgellmError as error:
            assert "not finite" in str(error)
        expert[:] = kept
    assert harmless == 2


@pytest.mark.parametrize("broken", [[0, 1, 2, 3, 4, 5], [4, 5], [5]])
def test_scores_that_are_not_numbers_choose_no_expert_out_of_range(broken):
    """Compiled code checks no index."""
    scores = torch.arange(6.0)[None]
    scores[0, broken] = torch.nan
    best, expert_ids = top(scores, 2)
    assert expert_ids.max() < 6
    assert best.isnan().any()


def test_the_parameters_are_packed_and_open_as_safetensors(module, bundle):
    folder = module(*PACKED)
    with safe_open(folder / PARAMETERS, "np") as file:
        words = file.get_tensor("layers.0.mlp.down_proj.weight")
    assert words.nbytes == 64 * 96 // 2
    stored = open_bundle(bundle(*PACKED[:2])).manifest.tensors["layers.0.mlp.down_proj.weight"]
    assert words.tobytes() in (bundle(*PACKED[:2]) / "weights.bin").read_bytes()[stored.offset :]


def test_the_commands_work_unchanged(module, bundle):
    def call(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    folder, prompt = module(*LLAMA), ("a b the a b the", "--max-tokens=20")
    assert call("run", folder, *prompt)["text"] == call("run", bundle(), *prompt)["text"]
    assert call("bench", folder, "--prompt-tokens=8", "--rounds=1")["engine"] == "IREE"
    drift = call("drift", folder, "--chunks=2")
    assert drift["mean_kl"] < 1e-8
    assert len(drift["blame"]) == 4


def test_a_snapshot_outlives_growth(module):
    model, ids = edgellm.load(module(*JAMBA), threads=1), token_ids(300)
    sequence = model.start()
    sequence.feed(ids[:20])
    snapshot, expected = sequence.snapshot(), sequence.feed(ids[20:])
    for restored in (sequence, model.start()):
        restored.restore(snapshot)
        assert_matches(restored.feed(ids[20:]), expected)


@pytest.mark.large
def test_vulkan_gives_the_cpus_logits(module):
    tool("vulkan")
    model, ids = edgellm.load(module(*PACKED, "vulkan"), "webgpu"), token_ids(12)
    expected = bundle_logits(edgellm.load(module(*PACKED)), ids)
    assert token_errors(bundle_logits(model, ids, [5, 1, 1, 5]), expected).max() < 2e-3


def test_another_version_of_iree_compiles_again_once(module, monkeypatch):
    folder = module(*BERT)
    expected = edgellm.load(folder).encode([5, 6])
    monkeypatch.setattr(program, "installed_version", lambda: (99, 0))
    assert_matches(edgellm.load(folder).encode([5, 6]), expected)
    monkeypatch.setitem(sys.modules, "iree.compiler.tools.binaries", None)
    assert_matches(edgellm.load(folder).encode([5, 6]), expected)
    monkeypatch.setattr(program, "installed_version", lambda: (99, 1))
    with pytest.raises(EdgellmError, match=r'pip install "\.\[mlir\]"'):
        edgellm.load(folder)


def test_a_strangers_machine_code_runs_only_once_it_is_trusted(module, tmp_path, monkeypatch):
    folder = shutil.copytree(module(*LLAMA), tmp_path / "bundle")
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))
    with pytest.raises(EdgellmError, match="edgellm trust"):
        edgellm.load(folder)
    assert CliRunner().invoke(main, ["trust", str(folder)]).exit_code == 0
    assert edgellm.load(folder).start().feed([5]).shape == (300,)
    edit_json(folder / "edgellm.json", vocab_size=10**6)
    with pytest.raises(EdgellmError, match="edgellm trust"):
        edgellm.load(folder)


ONLY_THE_RUNTIME = """
import sys
sys.modules.update(dict.fromkeys(["onnxruntime", "torch", "torch_mlir", "iree.compiler"]))
import edgellm
print("".join(edgellm.load(sys.argv[1]).generate("a b", max_tokens=2)))
"""


def test_running_needs_only_irees_runtime(module):
    assert not run_python(ONLY_THE_RUNTIME, module(*LLAMA)).stderr


@pytest.mark.parametrize("missing", ["torch_mlir", "iree.compiler.tools.binaries", "iree.runtime"])
def test_a_missing_package_gets_its_install_command(missing, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(EdgellmError, match=r'pip install "\.\[(mlir|iree)\]"'):
        edgellm.export(checkpoint("mamba"), tmp_path / "out", format="mlir")
    assert not list(tmp_path.iterdir())


def test_a_dialect_needs_mlir(tmp_path):
    with pytest.raises(EdgellmError, match="--format mlir"):
        edgellm.export("anything", tmp_path / "out", dialect="torch")


def test_the_docs_say_which_families_export():
    paragraphs = (ROOT / "docs/models.md").read_text().split("\n\n")
    table = next(text for text in paragraphs if text.startswith("| Family")).splitlines()[2:]
    cells = (re.split(r" *\| *", line)[1:] for line in table)
    listed = {t for row in cells if row[3] == "Yes" for t in re.findall(r"`(.*?)`", row[1])}
    tested = {model_type(name) for name, *_ in EVERY_ROW}
    assert {name.removesuffix("_text") for name in listed} == tested


def test_a_reply_never_takes_the_slow_step_after_its_prompt(module, monkeypatch):
    model, sizes = edgellm.load(module(*PACKED), threads=1), []
    run = model.engine.run
    monkeypatch.setattr(
        model.engine, "run", lambda step, *a, **k: (sizes.append(len(step.ids)), run(step, *a, **k))
    )
    "".join(model.generate("ab " * 20, regex="(ab ){9}", max_tokens=20))
    assert len(sizes) > 5 and set(sizes[1:]) == {1}


def test_rollback_undoes_draft_tokens(module):
    assert_rolls_back(edgellm.load(module(*JAMBA)))


def test_an_interrupted_growth_changes_nothing(module):
    model = edgellm.load(module(*LLAMA), threads=1)
    sequence, ids = model.start(), token_ids(300)
    sequence.feed(ids[:5])
    once = [mock.DEFAULT, KeyboardInterrupt]
    with (
        mock.patch.object(cache, "padded", side_effect=once, wraps=cache.padded),
        pytest.raises(KeyboardInterrupt),
    ):
        sequence.feed(ids[5:])
    assert_matches(sequence.feed(ids[5:9]), model.start().feed(ids[:9]))


def test_the_weights_go_back_to_onnx(module, bundle, tmp_path):
    back = edgellm.export(module(*PACKED), tmp_path / "onnx")
    assert (
        open_bundle(Path(back)).manifest.files
        == open_bundle(bundle(precision="int4")).manifest.files
    )


def test_the_plan_counts_an_unpacked_matrix_and_the_scores(module, bundle):
    ours, onnx = (
        edgellm.plan(folder, "raspberry-pi-5", 1024).options[0]
        for folder in (module(*PACKED), bundle(precision="int4"))
    )
    assert ours.scratch - onnx.scratch == 4 * 300 * 64 + 3 * 4 * 4 * 256 * 1024


def test_refusals_come_before_the_long_work(checkpoint, tmp_path, monkeypatch):
    with pytest.raises(EdgellmError, match="sorts its tokens"):
        edgellm.export(checkpoint("glam-expert-choice"), tmp_path / "out", format="mlir")
    (tmp_path / "file").touch()
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "file"))
    with pytest.raises(EdgellmError, match="Set EDGELLM_CACHE"):
        edgellm.export(checkpoint("llama-gqa-tied"), tmp_path / "out", format="mlir")


def test_a_cuda_bundle_falls_back_without_a_driver(module, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(module(*LLAMA), tmp_path / "bundle")
    edit_json(folder / "edgellm.json", provider="cuda")
    monkeypatch.setattr(
        engine, "available_memory", mock.Mock(side_effect=[nvidia.NoGpu("no driver"), 2**40])
    )
    assert edgellm.load(folder, threads=1).engine.provider == "cpu"
    assert "no driver" in caplog.text
