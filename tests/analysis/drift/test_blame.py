import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edgellm
from edgellm.analysis.drift.passages import default_text
from edgellm.analysis.drift.report import CAUSES
from edgellm.bundle.folder import digest_file, manifest_bytes, open_bundle
from edgellm.bundle.manifest import GRAPH, MANIFEST, WEIGHTS
from edgellm.quant.weights_file import stored_bytes

TEXT = default_text()[:400]


def blame(folder):
    return edgellm.measure_drift(folder, text=TEXT, chunks=1).blame


def cause(entry):
    return max(CAUSES, key=lambda name: getattr(entry, name))


def damaged(folder, copy, damage):
    """A copy whose manifest vouches for the damage, as a faulty export's would."""
    manifest = open_bundle(folder).manifest
    damage(Path(shutil.copytree(folder, copy)), manifest)
    files = {name: digest_file(copy / name) for name in manifest.files}
    (copy / MANIFEST).write_bytes(manifest_bytes(replace(manifest, files=files)))
    return copy


@pytest.mark.parametrize(
    ("name", "tensor", "part"),
    [
        ("llama-gqa-tied", "layers.0.mlp.down_proj", "layer 0"),
        ("llama-gqa-tied", "layers.1.self_attn.o_proj", "layer 1"),
        ("llama-mha-odd", "lm_head", "head"),
        ("llama-mha-odd", "embed_tokens", "embedding"),
        ("gemma4-e2b", "layers.4.mlp.gate_up_proj", "layer 4"),
        ("jamba", "layers.2.feed_forward.experts.down_proj", "layer 2"),
        ("retnet", "layers.1.retention.in_proj", "layer 1"),
    ],
)
def test_damaged_weights_are_named_first(name, tensor, part, bundle, tmp_path):
    def damage(folder, manifest):
        stored = manifest.tensors[f"{tensor}.weight"]
        codes = np.memmap(folder / WEIGHTS, np.uint8, "r+", stored.offset, stored_bytes(stored)[0])
        codes[::3] = np.random.default_rng(0).integers(256, size=len(codes[::3]))
        codes.flush()

    worst, *rest = blame(damaged(bundle(name, "int8"), tmp_path / "copy", damage))
    assert (worst.part, cause(worst)) == (part, "weights")
    assert worst.total > 2 * rest[0].total


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_damaged_graph_is_export_error(precision, bundle, tmp_path):
    def damage(folder, _):
        model = onnx.load(folder / GRAPH, load_external_data=False)
        last = [node for node in model.graph.node if node.op_type.startswith("Attention")][-1]
        next(a for a in last.attribute if a.name == "scale").f *= 2
        (folder / GRAPH).write_bytes(model.SerializeToString())

    worst, *rest = blame(damaged(bundle(precision=precision), tmp_path / "copy", damage))
    assert (worst.part, cause(worst)) == ("layer 1", "export")
    assert sum(entry.export for entry in rest) < worst.export / 1000


@pytest.mark.parametrize(
    ("precision", "expected"), [("int4", "weights"), ("fp32+int8-kv", "kv"), ("fp16", "weights")]
)
def test_the_estimates_add_up_to_about_the_drift(precision, expected, bundle, kernels, monkeypatch):
    monkeypatch.setattr("edgellm.analysis.drift.measure.apportioned", lambda blames, _: blames)
    drift = edgellm.measure_drift(bundle(precision=precision), text=TEXT * 2, chunks=1)
    sums = {name: sum(getattr(entry, name) for entry in drift.blame) for name in CAUSES}
    assert max(sums, key=sums.get) == expected
    assert 0.5 < sum(sums.values()) / drift.mean_kl < 2
    assert (sums["activations"] > 0) == (precision == "int4")
    assert sums["export"] < sums[expected] / 10


def test_blame_adds_up_to_the_mean_however_large_the_errors(bundle, tmp_path):
    def damage(folder, manifest):
        stored = manifest.tensors["layers.0.mlp.down_proj.weight"]
        scales = np.memmap(folder / WEIGHTS, np.float16, "r+", stored.scales_offset, 64)
        scales *= 1000
        scales.flush()

    folder = damaged(bundle(precision="int8"), tmp_path / "copy", damage)
    drift = edgellm.measure_drift(folder, text=TEXT, chunks=1)
    assert drift.blame[0].part == "layer 0"
    assert sum(entry.total for entry in drift.blame) == pytest.approx(drift.mean_kl)


def test_a_bundle_without_marks_says_why_it_has_no_blame(bundle, tmp_path):
    def damage(folder, _):
        graph = (folder / GRAPH).read_bytes()
        (folder / GRAPH).write_bytes(graph.replace(b"residual.", b"anything."))

    drift = edgellm.measure_drift(damaged(bundle(), tmp_path / "copy", damage), text=TEXT)
    assert (drift.blame, drift.mean_kl < 1e-9) == ([], True)
    assert "export it again" in drift.no_blame
