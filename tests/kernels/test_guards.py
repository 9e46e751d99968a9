"""A bundle is input: kernels refuse shapes and indices that would take them out of bounds."""

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from edgellm.ops.schema import SCHEMAS
from tests.kernels.foreign import Refused
from tests.kernels.single_op import every_set, run_op, stored, stored_experts

INT4, _ = stored(torch.ones(32, 40), "int4")
CACHE = {"keys": torch.zeros(2, 2, 6, 8), "values": torch.zeros(2, 2, 6, 8)}
STEP = {"slots": torch.tensor([0, 1]), "positions": torch.tensor([5, 0])}
ANGLES = {"cos": torch.ones(2, 4), "sin": torch.ones(2, 4)}
LINEAR = {"x": torch.ones(3, 40), "bias": torch.ones(32), "norm": torch.ones(40), **INT4}
VALID = {
    "Linear": (
        {"outputs": 32, "gate": 0, "epsilon": 0.1},
        LINEAR
        | {name: torch.ones(3, 32) for name in ("residual", "factor")}
        | {"post_norm": torch.ones(32), "post_bias": torch.ones(32), "post_scale": torch.ones(1)},
    ),
    "BatchMatmul": ({}, {"a": torch.ones(2, 3, 4), "b": torch.ones(2, 4, 5)}),
    "Router": (
        {"top": 3, "renormalize": 1, "epsilon": 0.1, "scale": 1.0},
        {"x": torch.ones(2, 8), "weight": torch.ones(3, 8), "norm": torch.ones(8)},
    ),
    "Embedding": ({"rows": 32, "width": 40}, {"ids": torch.tensor([31]), **INT4}),
    "RmsNorm": (
        {"epsilon": 0.1},
        {"x": torch.ones(2, 8), "weight": torch.ones(4), "residual": torch.ones(2, 8)},
    ),
    "StoreKv": (
        {"key_offset": 0, "value_offset": 4, "epsilon": 0.1},
        {"k": torch.ones(2, 16), "v": torch.ones(2, 20), **CACHE, **STEP, **ANGLES}
        | {"k_norm": torch.ones(8), "v_norm": torch.ones(8)},
    ),
    "SparseAttention": (
        {"scale": 1.0},
        {
            "q": torch.ones(2, 32),
            **CACHE,
            "slots": STEP["slots"],
            "attention_bias": torch.ones(2, 24),
        }
        | {
            "run_starts": torch.tensor([[[0, 9]], [[1, 1]]]),
            "run_lengths": torch.tensor([[[0, 6]], [[2, 3]]]),
        },
    ),
    "Attention": (
        {"heads": 4, "query_offset": 0, "window": 0, "scale": 1.0, "epsilon": 0.1},
        {"q": torch.ones(2, 32), **CACHE, **STEP, **ANGLES, "q_norm": torch.ones(8)},
    ),
    "FullAttention": (
        {"heads": 2, "head_size": 4, "scale": 1.0}
        | {"query_offset": 0, "key_offset": 0, "value_offset": 0},
        {name: torch.ones(3, 8) for name in "qkv"}
        | {"starts": torch.tensor([0, 0, 2]), "spans": torch.tensor([2, 2, 1])}
        | {"buckets": torch.tensor([0.0, 1, 2])}
        | {"query_bias": torch.ones(3, 6), "key_bias": torch.ones(3, 6)},
    ),
    "Experts": (
        {"count": 2, "inner": 33, "activation": 1, "gated": 1, "epsilon": 0.1},
        {"x": torch.ones(2, 33), "norm": torch.ones(33), "residual": torch.ones(2, 33)}
        | {"expert_ids": torch.tensor([[0, 1], [1, 0]]), "routing_weights": torch.ones(2, 2)}
        | stored_experts("up", torch.ones(192, 33), "int4")[0]
        | stored_experts("down", torch.ones(96, 33), "int8")[0],
    ),
    "CausalConv": (
        {"x_offset": 1, "activation": 1},
        {"x": torch.ones(2, 6), "state": torch.ones(2, 3, 5), **STEP}
        | {"taps": torch.ones(4, 5), "bias": torch.ones(5)},
    ),
    "SelectiveScan": (
        {"groups": 2, "rank": 4, "low": 0.0, "high": 1.0}
        | {f"{name}_offset": 0 for name in SCHEMAS["SelectiveScan"].offsets},
        {"x": torch.ones(2, 8), "state": torch.ones(2, 8, 3), **STEP, "a": -torch.ones(4, 3)}
        | {"b": torch.ones(2, 6), "c": torch.ones(2, 6), "steps": torch.ones(2, 4)}
        | {"step_bias": torch.ones(4), "skip": torch.ones(4), "gate": torch.ones(2, 8)}
        | stored(torch.ones(4, 4), "int8")[0],
    ),
    "ModalScan": (
        {},
        {
            "x": torch.ones(2, 3),
            "state": torch.ones(2, 3, 4),
            **STEP,
            "system": torch.ones(3, 5, 4),
        },
    ),
}
FREE_SIZES = {("Embedding", "ids", 0), ("Router", "x", 0)}
FREE_SIZES |= {("BatchMatmul", "a", 1), ("BatchMatmul", "b", 2)}


def refused(op, attributes=None, **changes):
    valid_attributes, inputs = VALID[op]
    with pytest.raises((Fail, InvalidArgument, RuntimeException)):
        run_op("1", op, valid_attributes | (attributes or {}), **inputs | changes)


@pytest.mark.parametrize("op", VALID)
def test_each_input_is_refused_when_a_dimension_is_short(op):
    attributes, inputs = VALID[op]
    run_op("1", op, attributes, **inputs)
    for name, tensor in inputs.items():
        refused(op, **{name: tensor[None]})
        for axis, length in enumerate(tensor.shape):
            if (op, name, axis) not in FREE_SIZES:
                refused(op, **{name: tensor.narrow(axis, 0, length - 1)})


@pytest.mark.parametrize(
    ("op", "name", "values"),
    [
        ("Embedding", "ids", [32]),
        ("Embedding", "ids", [-1]),
        ("StoreKv", "slots", [0, 2]),
        ("StoreKv", "slots", [-1, 0]),
        ("StoreKv", "positions", [0, -1]),
        ("Experts", "expert_ids", [[0, 2], [1, 0]]),
        ("Experts", "expert_ids", [[0, 1], [-1, 0]]),
        ("CausalConv", "slots", [0, 2]),
        ("SelectiveScan", "slots", [-1, 0]),
        ("ModalScan", "slots", [2, 0]),
        ("FullAttention", "starts", [0, -1, 2]),
        ("FullAttention", "spans", [2, 2, 2]),
        ("FullAttention", "spans", [2, 0, 1]),
        ("FullAttention", "buckets", [0.0, 1.0, 3.0]),
        ("FullAttention", "buckets", [0.0, torch.nan, 2.0]),
        ("SparseAttention", "slots", [0, 2]),
        ("SparseAttention", "run_starts", [[[0, -1]], [[0, 0]]]),
        ("SparseAttention", "run_starts", [[[0, 2**63 - 1]], [[0, 0]]]),
        ("SparseAttention", "run_lengths", [[[0, 7]], [[0, 0]]]),
        ("SparseAttention", "run_lengths", [[[0, -1]], [[0, 0]]]),
        ("SparseAttention", "run_lengths", [[[6, 1]], [[0, 0]]]),
        ("Attention", "slots", [0, 2]),
        ("Attention", "positions", [6, 0]),
        ("Attention", "positions", [2**63 - 1, 0]),
    ],
)
def test_indices_out_of_range_are_refused(op, name, values):
    refused(op, **{name: torch.tensor(values)})


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Linear", {"outputs": 64}),
        ("Linear", {"gate": 5}),
        ("Linear", {"factor_offset": 1}),
        ("Router", {"top": 4}),
        ("Router", {"top": 0}),
        ("Embedding", {"width": 65}),
        ("StoreKv", {"value_offset": 5}),
        ("StoreKv", {"key_offset": -1}),
        ("Attention", {"heads": 3}),
        ("Experts", {"count": 3}),
        ("Experts", {"inner": 49}),
        ("Experts", {"activation": 5}),
        ("CausalConv", {"x_offset": 2}),
        ("SelectiveScan", {"groups": 0}),
        ("SelectiveScan", {"rank": 5}),
        ("SelectiveScan", {"groups": 4}),
        *(("SelectiveScan", {f"{name}_offset": 1}) for name in SCHEMAS["SelectiveScan"].offsets),
        ("Attention", {"query_offset": 2**40}),
    ],
)
def test_attributes_out_of_range_are_refused(op, attributes):
    refused(op, attributes)


def test_empty_matrices_of_any_size_are_no_work():
    a, b = torch.empty(0, 48, 2**30), torch.empty(0, 2**30, 2**28)
    assert run_op("1", "BatchMatmul", {}, a=a, b=b).shape == (0, 48, 2**28)


@every_set
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_quantizing_activations_does_not_hide_a_non_finite_one(form, precision, bad):
    x = torch.ones(2, 40)
    x[1, 5] = bad
    weight, _ = stored(torch.ones(3, 40), precision)
    y = run_op(form, "Linear", {"outputs": 3, "gate": 0, "epsilon": 0.0}, x=x, **weight)
    assert y.isfinite().tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize("op", ["Experts", "CausalConv", "SelectiveScan", "ModalScan"])
def test_cuda_gives_nan_for_an_index_out_of_range_since_its_host_cannot_refuse_one(op):
    attributes, inputs = VALID[op]
    attributes = attributes | ({"rank": 0} if "rank" in attributes else {})
    for index in (2, -1, 2**40):
        bad = {"expert_ids": [[0, 1], [index, 0]]} if op == "Experts" else {"slots": [0, index]}
        changed = inputs | {"norm": None} | {k: torch.tensor(v) for k, v in bad.items()}
        result = run_op("cuda", op, attributes, **changed)
        y = result if op == "Experts" else result[0]
        assert y[0].isfinite().all() and y[1].isnan().all()


def test_cuda_refuses_by_name_an_attribute_that_it_does_not_read():
    attributes, inputs = VALID["Experts"]
    inputs = inputs | {"norm": None}
    run_op("cuda", "Experts", attributes | {"limit": 0.0}, **inputs)
    with pytest.raises(Refused, match=r"Experts.* lacks the attribute limit"):
        run_op("cuda", "Experts", attributes | {"limit": 7.0}, **inputs)
