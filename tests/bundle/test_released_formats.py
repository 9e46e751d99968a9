"""Each folder in `released` is a tiny model with random weights, as that format's release wrote it.

Beside it are the logits that the release gave. Never write either again.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import edgellm
from edgellm.bundle.folder import open_bundle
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
    # MatMulNBits rounds activations in its own way.
    assert error_of(logits, np.load(f"{folder}.npy")) < (0.05 if kernels == "0" else 2e-3)
    assert read_bundle(model.bundle).model.vocab_size == logits.shape[1]
    assert edgellm.inspect(folder).layers


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_bundle_can_be_rebuilt_with_its_weights(folder, tmp_path):
    rebuilt = edgellm.export(folder, tmp_path / "new", device="cpu")
    old, new = (read_bundle(open_bundle(Path(path))) for path in (folder, rebuilt))
    for name, tensor in tensors(old.model).items():
        assert torch.equal(*(side.weights.rows(name, 0, len(tensor)) for side in (old, new)))


def test_an_mlir_bundle_that_a_release_trusted_stays_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path))
    folder = FOLDERS[0].with_name("format-4-mlir")
    with pytest.raises(edgellm.EdgellmError, match="edgellm trust"):
        edgellm.load(folder)
    (tmp_path / "trusted").mkdir()
    (tmp_path / "trusted/df8c4139906a06947e21fe60c6c0241799a40ca1a73aab59ba5ce3a87b75c3ab").touch()
    assert edgellm.load(folder).manifest.compiled
