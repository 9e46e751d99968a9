"""Each folder in `released` is a tiny model with random weights, as that format's release wrote it.

Beside it are the logits that the release gave. Never write either again.
"""

from pathlib import Path

import numpy as np
import pytest

import edgellm
from edgellm.models.reference import Reference
from edgellm.quant.activations import activation_rounding
from edgellm.quant.sources import read_bundle
from tests.support import error_of, token_errors

FOLDERS = sorted(Path(__file__).with_name("released").glob("*/"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_bundle_opens_whole(folder, kernels):
    model = edgellm.load(folder)
    logits = model.start().feed(list(range(20)), all_logits=True)
    stored, released = read_bundle(model.bundle), np.load(f"{folder}.npy")
    errors = token_errors(logits, released)
    # MatMulNBits rounds activations in its own way.
    limit = 0.05 if kernels == "0" else 2e-3
    if folder.name == "format-2":
        # One activation of the last token lies within 1e-5 of a rounding boundary. The release
        # fell on one side, and Torch falls on the other.
        hook = activation_rounding(model.manifest, "cpu", model.engine.kernels)
        reference = Reference(stored.model, stored.weights, model.manifest.kv_dtype)
        in_torch = reference.logits(list(range(20)), hook=hook).numpy()
        errors[-1] = min(errors[-1], error_of(logits[-1], in_torch[-1]))
    assert errors.max() < limit
    assert stored.model.vocab_size == logits.shape[1]
    assert edgellm.inspect(folder).layers
