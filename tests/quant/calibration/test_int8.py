import pytest

import edgellm
from edgellm.models.weights import matrices
from edgellm.quant.calibration.bit_widths import int8_formats
from edgellm.quant.calibration.int8_costs import int8_costs
from edgellm.quant.calibration.passages import choose_passages
from edgellm.quant.sources import read_model
from tests.support import edit_tensors


@pytest.fixture
def outlying(own_checkpoint):
    """As in GPT-2: a few of the head's inputs are huge, and their weights alike for every token."""

    def edit(tensors):
        tensors["model.norm.weight"][:2] = 500
        tensors["model.embed_tokens.weight"][:, :2] = 0.05

    edit_tensors(own_checkpoint, edit)
    return own_checkpoint


def mean_kl(folder):
    return edgellm.measure_drift(folder, chunks=1, blame=False).mean_kl


def test_a_sensitive_matrix_stays_in_fp16(outlying, tmp_path, monkeypatch):
    exported = edgellm.export(outlying, tmp_path / "measured", "int8")
    assert exported.kept_in_fp16 == ("embed_tokens.weight",)
    assert edgellm.export(exported, tmp_path / "gpu", device="cuda").kept_in_fp16
    monkeypatch.setattr("edgellm.quant.calibration.bit_widths._INT8_KL", 1e9)
    plain = edgellm.export(outlying, tmp_path / "plain", "int8")
    assert mean_kl(exported) < 0.004 < mean_kl(plain)


@pytest.mark.parametrize("name", ["llama-gqa-tied", "jamba"])
def test_the_estimate_is_near_the_measured_kl(name, checkpoint, bundle, tmp_path):
    original = read_model(str(checkpoint(name)))
    costs = int8_costs(original, choose_passages(original, None).ids, tmp_path)
    assert 1 / 3 < sum(costs.values()) / mean_kl(bundle(name, "int8")) < 3
    assert set(int8_formats(original.model, costs).values()) == {"int8"}


def test_drift_that_is_spread_evenly_widens_nothing(checkpoint):
    model = read_model(str(checkpoint("llama-gqa-tied"))).model
    costs = {name: float(module.size) for name, module in matrices(model).items()}
    assert set(int8_formats(model, costs).values()) == {"int8"}


def test_only_a_masked_lm_among_encoders_takes_16_bit_activations(bundle):
    coarse = [
        edgellm.load(bundle(n, "int8")).manifest.coarse_activations for n in ("bert", "bert-masked")
    ]
    assert coarse == [True, False]
