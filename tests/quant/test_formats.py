from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.formats import FORMATS, quantized_formats
from edgellm.quant.activations import matmul_input
from edgellm.quant.blocks import round_to_nearest
from edgellm.quant.sources import read_bundle, read_model
from edgellm.quant.tiles import from_tiles, to_tiles
from edgellm.quant.weights_file import write_weights
from tests.cases import VOCAB


def test_int4_gives_the_spare_code_to_the_extreme():
    weight = torch.tensor([[4.0, -4.0 + 1e-3, 1.2, 0.0], [0, 0, 0, 0]])
    blocks = round_to_nearest(weight, FORMATS["int4"])
    assert blocks.values(4).tolist() == [[4.0, -3.5, 1.0, 0.0], [0, 0, 0, 0]]


@pytest.mark.parametrize("format", quantized_formats("tiles"), ids=lambda format: format.name)
@given(rows=st.integers(1, 40), columns=st.integers(1, 100))
def test_tiles_lose_nothing_and_have_the_shapes_of_the_table(format, rows, columns):
    torch.manual_seed(rows)
    blocks = round_to_nearest(torch.randn(rows, columns), format)
    codes, scales = to_tiles(blocks)
    assert (codes.shape, scales.shape) == format.shapes((rows, columns), "tiles")
    assert (codes.nbytes, scales.nbytes) == format.sizes((rows, columns), "tiles")
    packed, scales = from_tiles(codes, scales)
    assert np.array_equal(format.unpack(packed[:rows].numpy()), blocks.codes)
    assert torch.equal(scales[:rows], blocks.scales)


def test_five_bit_codes_are_packed_as_the_format_documents():
    codes = np.zeros(32, np.uint8)
    codes[8 * 2 + 2 * 3 + 1] = 16 + 9
    assert FORMATS["int5"].pack(codes).tolist() == [0] * 11 + [9 << 4] + [0] * 7 + [1 << 5]


@pytest.mark.parametrize(("name", "limit"), [("int4", 0.09), ("int5", 0.045), ("int8", 0.006)])
@pytest.mark.parametrize("columns", [64, 72, 200])
def test_a_partial_group_quantizes_as_well_as_a_whole_one(name, limit, columns):
    torch.manual_seed(0)
    weight = torch.randn(200, columns)
    assert (round_to_nearest(weight, FORMATS[name]).values(columns) - weight).std() < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 1e-3), ("int8", 0.006), ("int4", 0.09)])
def test_a_bundle_reads_back_as_its_quantized_source(precision, limit, checkpoint, bundle):
    source = read_model(str(checkpoint("llama-mha-odd"))).weights
    opened = open_bundle(bundle("llama-mha-odd", precision))
    weights = read_bundle(opened).weights
    for name, stored in opened.manifest.tensors.items():
        expected = source.rows(name, 3, stored.shape[0])
        actual = weights.rows(name, 3, stored.shape[0])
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


def test_any_source_can_give_rows_that_are_already_quantized(bundle, tmp_path):
    opened = open_bundle(bundle(precision="int4"))
    stored = read_bundle(opened)
    source = SimpleNamespace(
        blocks=stored.weights.blocks,
        rows=lambda name, *run: (
            None if stored.weights.blocks(name, *run) else stored.weights.rows(name, *run)
        ),
    )
    write_weights(tmp_path / "weights", stored.model, source, opened.manifest.tensors)
    assert (tmp_path / "weights").read_bytes() == opened.weights.read_bytes()


@pytest.mark.parametrize(
    ("kernels", "name", "coarse", "limit"),
    [
        ("avx2", "int4", True, 127),
        ("avx2", "int8", False, 32767),
        ("avx2", "int8", True, 64),
        ("avx512", "int8", True, 127),
        (None, "int8", False, 127),
    ],
)
def test_each_kernel_set_chooses_its_activations(kernels, name, coarse, limit):
    x = torch.tensor([[limit, 1.25, 0.25]])
    assert matmul_input(x, FORMATS[name], kernels, coarse).tolist() == [[limit, 1, 0]]


def test_quantized_weights_are_not_quantized_again(bundle, tmp_path):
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
