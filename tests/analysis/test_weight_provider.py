"""The provider's gradients, against finite differences of its own forward pass."""

import pytest
import torch

from edgellm.models.reference.packing import all_logit_indices, pack_sequence
from edgellm.models.reference.streaming import Observer, WeightProvider
from edgellm.quant.sources import read_model
from tests.support import token_ids


class Nudge(Observer):
    """Moves the embeddings, and keeps them for their gradient."""

    def __init__(self, by):
        self.by = by

    def after_lookup(self, name, y):
        y.data += self.by
        self.embeddings = y


@pytest.mark.parametrize("name", ["qwen2", "jamba"])  # biases; experts and a scan
def test_a_run_is_differentiable(name, checkpoint):
    source = read_model(str(checkpoint(name)))
    provider = WeightProvider(source.model, source.weights)

    def loss(observer):
        ids, step = pack_sequence(source.model, token_ids(6))
        logits = provider.run(ids, step, all_logit_indices(source.model, ids), observer=observer)
        return logits.double().logsumexp(1).sum()

    loss(unmoved := Nudge(0)).backward()
    gradient = unmoved.embeddings.grad
    step = 1e-3 * gradient / gradient.norm()
    with torch.no_grad():
        slope = (loss(Nudge(step)) - loss(Nudge(-step))) / 2e-3
    assert float(slope) == pytest.approx(float(gradient.norm()), rel=0.01)
