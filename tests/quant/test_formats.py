import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.quant.blocks import round_to_nearest
from edgellm.quant.sources import read_bundle, read_model
from edgellm.quant.tiles import from_tiles, to_tiles
from edgellm.quant.weights_file import write_weights
from tests.cases import VOCAB

widths = st.sampled_from([4, 5, 8])


def test_int4_gives_the_spare_code_to_the_extreme():
    blocks = round_to_nearest(torch.tensor([[4.0, -4.0 + 1e-3, 1.2, 0.0], [0, 0, 0, 0]]), 4)
    assert blocks.values(4).tolist() == [[4.0, -3.5, 1.0, 0.0], [0, 0, 0, 0]]


@given(rows=st.integers(1, 40), columns=st.integers(1, 100), bits=widths)
def test_tiles_lose_nothing(rows, columns, bits):
    torch.manual_seed(rows)
    blocks = round_to_nearest(torch.randn(rows, columns), bits)
    assert torch.equal(from_tiles(*to_tiles(blocks)).values(columns)[:rows], blocks.values(columns))


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.09), (5, 0.045), (8, 0.006)])
@pytest.mark.parametrize("columns", [64, 72, 200])
def test_a_partial_block_rounds_as_well_as_a_whole_one(bits, limit, columns):
    torch.manual_seed(0)
    weight = torch.randn(200, columns)
    assert (round_to_nearest(weight, bits).values(columns) - weight).std() < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 1e-3), ("int8", 0.006), ("int4", 0.09)])
def test_a_bundle_reads_back_as_its_rounded_source(precision, limit, checkpoint, bundle):
    source = read_model(str(checkpoint("llama-mha-odd"))).weights
    opened = open_bundle(bundle("llama-mha-odd", precision))
    for name, stored in opened.manifest.tensors.items():
        expected = source.rows(name, 3, stored.shape[0])
        actual = read_bundle(opened).weights.rows(name, 3, stored.shape[0])
        assert (actual - expected).norm() / expected.norm() < limit, name


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
def test_tied_tables_are_stored_once_and_untied_ones_twice(precision, bundle):
    def tables(name):
        stored = open_bundle(bundle(name, precision)).manifest.tensors
        return {key: t.format for key, t in stored.items() if t.shape[0] == VOCAB}

    head = "int8" if precision == "int4" else precision
    assert tables("llama-gqa-tied") == {"embed_tokens.weight": head}
    assert tables("llama-mha-odd") == {"embed_tokens.weight": precision, "lm_head.weight": head}


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_a_gpu_changes_no_tying(device, bundle):
    for name, tables in (("llama-gqa-tied", 1), ("llama-mha-odd", 2)):
        stored = open_bundle(bundle(name, "int4", device)).manifest.tensors.values()
        assert sum(tensor.shape[0] == VOCAB for tensor in stored) == tables


def test_quantizing_a_float_bundle_equals_exporting_the_checkpoint(bundle, tmp_path):
    exported = edgellm.quantize(bundle(), tmp_path / "int4", "int4", "rtn")
    direct = open_bundle(bundle(precision="int4")).manifest
    assert open_bundle(tmp_path / "int4").manifest == direct
    assert set(exported.left_in_float) == {
        n for n, t in direct.tensors.items() if len(t.shape) == 1
    }


def test_rounded_weights_are_not_rounded_again(bundle, tmp_path):
    with pytest.raises(EdgellmError, match="already int8"):
        edgellm.quantize(bundle(precision="int8"), tmp_path / "int4", "int4")


@pytest.mark.parametrize(
    ("value", "precision", "message"),
    [(torch.nan, "fp32", "NaN"), (1e5, "fp16", "too large"), (1e7, "int4", "too large")],
)
def test_weights_that_a_format_cannot_hold_are_refused(value, precision, message, bundle, tmp_path):
    class Constant:
        def rows(self, name, start, stop):
            return torch.full((stop - start, *plan[name].shape[1:]), value)

    opened = open_bundle(bundle(precision=precision))
    plan = opened.manifest.tensors
    with pytest.raises(EdgellmError, match=message):
        write_weights(tmp_path / "weights", read_bundle(opened).model, Constant(), plan)
