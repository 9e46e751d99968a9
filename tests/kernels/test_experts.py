"""The experts' kernel and fallback against the op's eager definition, on odd sizes."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from edgellm import ops
from edgellm.ops.moe import mix
from edgellm.quant.blocks import quantize_activations
from tests.kernels.single_op import every_form, run_op, stored_experts


def stack(matrices, outputs, inputs):
    weights = torch.randn(matrices, outputs, inputs) * inputs**-0.5
    return functional.pad(weights, (0, 0, 0, -outputs % 16)).flatten(0, 1)


@every_form("cuda")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int5", "int4"])
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**16),
    tokens=st.just(1) | st.integers(1, 40),
    sizes=st.tuples(st.integers(1, 80), st.integers(1, 70)),
    count=st.integers(1, 7),
    top=st.integers(1, 3),
    activation=st.sampled_from([ops.SILU, ops.GELU_TANH, ops.RELU, ops.GELU]),
    extras=st.sets(st.sampled_from(["gated", "norm", "residual", "limit", "dropped"])),
)
@example(seed=0, tokens=300, sizes=(700, 100), count=2, top=2, activation=1, extras={"gated"})
def test_experts(form, precision, seed, tokens, sizes, count, top, activation, extras):
    torch.manual_seed(seed)
    (hidden, inner), gated = sizes, int("gated" in extras)
    given_up, up = stored_experts("up", stack(count * (1 + gated), inner, hidden), precision)
    given_down, down = stored_experts("down", stack(count, hidden, inner), precision)
    # A token may choose one expert twice.
    routed = {
        "expert_ids": torch.randint(count, (tokens, top)),
        "routing_weights": torch.rand(tokens, top),
    }
    if "dropped" in extras:
        routed["routing_weights"] *= torch.rand(tokens, top) < 0.5
    x = torch.randn(tokens, hidden)
    norm = torch.randn(hidden) if "norm" in extras and form != "cuda" else None
    residual = torch.randn(tokens, hidden) if "residual" in extras else None

    attributes = {"count": count, "activation": activation, "gated": gated}
    attributes |= {"limit": 0.7} if gated and "limit" in extras and form != "cuda" else {}
    actual = run_op(
        form,
        "Experts",
        attributes | {"inner": inner, "epsilon": 1e-3},
        **{"x": x, "norm": norm, "residual": residual} | routed | given_up | given_down,
    )
    actual = actual if residual is None else actual - residual
    x = x if norm is None else ops.rms_norm(x, norm, 1e-3)
    arguments = (x, *routed.values(), up, down, *attributes.values())
    exact = ops.experts(*arguments)
    if form == "cuda":  # which quantizes no activations
        assert_close(actual, exact, atol=2e-5, rtol=2e-5)
    elif precision in {"int4", "int5"} or (precision == "int8" and form == "0"):
        quantized = mix(lambda x, w, a, b: quantize_activations(x) @ w[a:b].T, *arguments)
        # A value on a boundary may round either way, so rows need only mostly agree.
        errors = torch.minimum((actual - quantized).abs().amax(1), (actual - exact).abs().amax(1))
        assert errors.median() < 1e-4 or tokens < 4
        assert errors.max() < 0.02
    else:
        tolerance = 1e-3 if precision == "int8" else 2e-5
        assert_close(actual, exact, atol=tolerance, rtol=tolerance)


@every_form("cuda")
def test_an_expert_that_nobody_chose_is_not_computed(form):
    up, down = stack(6, 16, 8), stack(3, 8, 16)
    up[32:64], down[16:32] = torch.nan, torch.nan
    inputs = {"expert_ids": torch.tensor([[0, 2], [2, 0]]), "routing_weights": torch.ones(2, 2)}
    attributes = {"count": 3, "activation": 1, "gated": 1, "inner": 16, "epsilon": 0.0}
    y = run_op(form, "Experts", attributes, x=torch.ones(2, 8), up=up, down=down, **inputs)
    assert y.isfinite().all()


@pytest.mark.parametrize("form", ["1", "portable"])
def test_a_routing_weight_of_zero_costs_no_matmul(form):
    up, down = stack(4, 16, 8), stack(2, 8, 16)
    up[32:] = torch.nan
    inputs = {
        "expert_ids": torch.tensor([[0, 1], [1, 1]]),
        "routing_weights": torch.tensor([[1.0, 0], [0, 0]]),
    }
    attributes = {"count": 2, "activation": 1, "gated": 1, "inner": 16, "epsilon": 0.0}
    y = run_op(form, "Experts", attributes, x=torch.ones(2, 8), up=up, down=down, **inputs)
    assert y[0].isfinite().all() and y[0].any() and not y[1].any()
