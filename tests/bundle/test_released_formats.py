"""Each folder in `released` is a tiny model with random weights, as that format's release wrote it.

Beside it are the logits that the release gave. Never write either again.
"""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from msgspec import structs

import edgellm
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.migration import migrated
from edgellm.models.weights import tensors
from edgellm.quant.sources import read_bundle
from tests.support import error_of

FOLDERS = sorted(Path(__file__).with_name("released").glob("*/"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_bundle_opens_whole(folder, kernels):
    edgellm.trust(folder)
    model = edgellm.load(folder, "cpu")
    source = list(range(9)) if model.manifest.task == "text2text" else None
    logits = model.start(source).feed(list(range(20)), all_logits=True)
    # MatMulNBits quantizes activations differently.
    assert error_of(logits, np.load(f"{folder}.npy")) < (0.05 if kernels == "0" else 2e-3)
    assert read_bundle(model.bundle).model.vocab_size == logits.shape[1]
    assert edgellm.inspect(folder).layers


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_bundle_can_be_rebuilt_with_its_weights(folder, tmp_path):
    rebuilt = edgellm.export(folder, tmp_path / "new", device="cpu")
    old, new = (read_bundle(open_bundle(Path(path))) for path in (folder, rebuilt))
    for name, tensor in tensors(old.model).items():
        assert torch.equal(*(side.weights.rows(name, 0, len(tensor)) for side in (old, new)))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_migration_gives_every_input_its_kind(folder):
    manifest = open_bundle(folder).manifest
    assert manifest.reusable_state
    if manifest.compiled:
        inputs = {name: entry.inputs for name, entry in manifest.compiled.entry_points.items()}
    else:
        models = {p.name: onnx.load(p, load_external_data=False) for p in folder.glob("*.onnx")}
        inputs = {name: [x.name for x in model.graph.input] for name, model in models.items()}
    assert inputs.keys() == manifest.graphs.keys()
    kinds = {x: manifest.graphs[graph][x] for graph, names in inputs.items() for x in names}
    assert {x for x in kinds if kinds[x] == "state"} == {spec.name for spec in manifest.state}
    assert ("source" in kinds.values()) == (manifest.task == "text2text")
    assert ("table_rows" in kinds.values()) == bool(manifest.host_tables)


@pytest.mark.parametrize(
    ("config", "chunk_dependent", "reusable"),
    [
        (b'{"rope_parameters": {"rope_type": "dynamic"}}', False, False),
        (b'{"rope_scaling": {"type": "dynamic"}}', False, False),
        (b'{"quantization_config": {"activation_scheme": "dynamic"}}', False, True),
        (b"{}", True, False),
    ],
)
def test_the_migration_finds_state_that_may_not_be_reused(config, chunk_dependent, reusable):
    old = structs.replace(open_bundle(FOLDERS[0]).manifest, graphs={}, whole_feeds=chunk_dependent)
    assert migrated(old, config).reusable_state == reusable


def test_an_mlir_bundle_that_a_release_trusted_stays_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    folder = FOLDERS[0].with_name("format-4-mlir")
    with pytest.raises(edgellm.EdgellmError, match="edgellm trust"):
        edgellm.load(folder)
    (tmp_path / "trusted").mkdir()
    (tmp_path / "trusted/df8c4139906a06947e21fe60c6c0241799a40ca1a73aab59ba5ce3a87b75c3ab").touch()
    assert edgellm.load(folder).manifest.compiled
