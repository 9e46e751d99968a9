"""Each folder in `released` is a tiny model with random weights, as that format's release wrote it.

Beside it are the logits that the release gave. Never write either again.
"""

from pathlib import Path

import numpy as np
import pytest

import edgellm
from edgellm.quant.sources import read_bundle
from tests.support import error_of

FOLDERS = sorted(Path(__file__).with_name("released").glob("*/"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_bundle_opens_whole(folder, kernels):
    model = edgellm.load(folder)
    logits = model.start().feed(list(range(20)), all_logits=True)
    # MatMulNBits rounds activations in its own way.
    assert error_of(logits, np.load(f"{folder}.npy")) < (0.05 if kernels == "0" else 2e-3)
    assert read_bundle(model.bundle).model.vocab_size == logits.shape[1]
    assert edgellm.inspect(folder).layers
