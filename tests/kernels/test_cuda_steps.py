"""The CUDA kernels on a prompt's steps, which take other paths than short, interleaved ones."""

import pytest
import torch
from torch.testing import assert_close

from edgellm import ops
from edgellm.ops.schema import SCHEMAS
from tests.kernels.single_op import run_op, stored_experts
from tests.kernels.test_experts import stack

CHANNELS = 11


def runs(*state):
    """Long runs of one sequence. The first slot goes on later, and the second starts again."""
    torch.manual_seed(0)
    spans = [(0, 5, 42), (1, 0, 16), (0, 42, 59), (2, 3, 5), (1, 0, 2), (1, 0, 1)]
    positions = torch.cat([torch.arange(start, end) for _, start, end in spans])
    slots = torch.cat([torch.full([end - start], slot) for slot, start, end in spans])
    x = torch.randn(len(slots), CHANNELS)
    return {"x": x, "state": torch.randn(4, *state), "slots": slots, "positions": positions}


def test_a_convolution_over_long_runs():
    inputs = runs(4, CHANNELS) | {"taps": torch.randn(5, CHANNELS), "bias": None}
    actual = run_op("cuda", "CausalConv", {"x_offset": 0, "activation": 1}, **inputs)
    assert_close(actual, list(ops.causal_conv(*inputs.values(), 1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "decays"), [(16, 16), (40, 1)])
def test_a_scan_over_long_runs(size, decays):
    inputs = runs(CHANNELS, size) | {"a": -torch.rand(CHANNELS, decays)}
    x, tokens = inputs["x"], len(inputs["x"])
    inputs |= {name: torch.randn(tokens, size) / 3 for name in "bc"}
    inputs |= {"steps": torch.randn_like(x), "step_bias": x[0], "skip": x[1], "gate": x.flip(0)}
    attributes = {f"{name}_offset": 0 for name in SCHEMAS["SelectiveScan"].offsets}
    attributes |= {"groups": 1, "rank": 0, "low": 0.0, "high": torch.inf}
    expected = ops.selective_scan(*inputs.values(), 0.0, torch.inf)
    actual = run_op("cuda", "SelectiveScan", attributes, **inputs)
    assert_close(actual, list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int4"])
@pytest.mark.parametrize("loads", [(9, 0, 1, 17, 0), (0, 33, 1, 64, 31)], ids=["few", "many"])
def test_uneven_loads_on_the_experts_and_choices_out_of_range(precision, loads):
    torch.manual_seed(0)
    count, hidden, inner = len(loads), 136, 40
    given_up, up = stored_experts("up", stack(2 * count, inner, hidden), precision)
    given_down, down = stored_experts("down", stack(count, hidden, inner), precision)
    expert_ids = torch.arange(-1, count + 1).repeat_interleave(torch.tensor([3, *loads, 2]))
    expert_ids = expert_ids[torch.randperm(len(expert_ids)), None]
    x, routing_weights = torch.randn(len(expert_ids), hidden), torch.rand(len(expert_ids), 1)
    attributes = {"count": count, "activation": 1, "gated": 1}
    inputs = (
        {"x": x, "expert_ids": expert_ids, "routing_weights": routing_weights}
        | given_up
        | given_down
    )
    actual = run_op("cuda", "Experts", attributes | {"inner": inner, "epsilon": 0.0}, **inputs)
    known = (expert_ids[:, 0] >= 0) & (expert_ids[:, 0] < count)
    expected = ops.experts(
        x[known], expert_ids[known], routing_weights[known], up, down, *attributes.values()
    )
    assert_close(actual[known], expected, atol=2e-5, rtol=2e-5)
    assert actual[~known].isnan().all()
