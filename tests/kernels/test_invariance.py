"""A token's result has the same bits, whichever tokens share its step."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgellm import ops
from edgellm.ops.cache_entries import to_entries
from tests.kernels.single_op import every_set, run_op, stored

seeds = st.integers(0, 2**16)


def assert_the_same_in_chunks(run, chunks):
    """`run` takes the tokens' numbers."""
    rows = torch.arange(sum(chunks))
    assert torch.equal(torch.cat([run(part) for part in rows.split(chunks)]), run(rows))


@every_set
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "coarse", "int5", "int4"])
@given(seed=seeds, inputs=st.integers(1, 1300), gate=st.sampled_from([0, ops.SILU]))
@settings(max_examples=6)
def test_linear(form, precision, seed, inputs, gate):
    torch.manual_seed(seed)
    weight, _ = stored(torch.randn(96, inputs), precision.replace("coarse", "int8"))
    weight |= {"bias": torch.randn(96), "norm": torch.randn(inputs)}
    weight |= {"post_norm": torch.randn(48 if gate else 96)}
    attributes = {"outputs": 96, "gate": gate, "epsilon": 0.1, "coarse": int(precision == "coarse")}
    x = torch.randn(39, inputs)
    assert_the_same_in_chunks(
        lambda rows: run_op(form, "Linear", attributes, x=x[rows], **weight), [1, 2, 5, 8, 9, 14]
    )


@every_set
@given(
    seed=seeds,
    group=st.integers(1, 7),
    size=st.sampled_from([6, 32, 40, 64]),
    start=st.integers(0, 1300),
    window=st.just(0) | st.integers(1, 300),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.int8]),
    quantized=st.booleans(),
)
@settings(max_examples=25)
def test_attention(form, seed, group, size, start, window, dtype, quantized):
    torch.manual_seed(seed)
    q, positions = torch.randn(70, group * size), torch.arange(start, start + 70)
    capacity = window + 69 if window else start + 70
    keys, values = to_entries(torch.randn(2, 1, 1, capacity, size), dtype)
    inputs = {"keys": keys, "values": values}
    if seed % 2:
        inputs |= {"buckets": torch.arange(9.0) % 4, "query_bias": torch.randn(1, group * 4)}
    attributes = {"heads": group, "query_offset": 0, "window": window, "scale": 0.4}
    attributes["quantized"] = int(quantized)

    def run(rows):
        step = {"q": q[rows], "slots": rows * 0, "positions": positions[rows]}
        return run_op(form, "Attention", attributes, **step, **inputs)

    assert_the_same_in_chunks(run, [1, 4, 1, 11, 52, 1])


@pytest.mark.parametrize("pair", [("neon", "i8mm"), ("avx512", "avx512"), ("avxvnni", "avxvnni")])
@pytest.mark.parametrize("precision", ["int8", "int5", "int4"])
def test_sets_that_must_agree(pair, precision):
    """The two Arm sets, and each x86 set with its emulation, which other machines rely on."""
    torch.manual_seed(0)
    weight, _ = stored(torch.randn(64, 300), precision)
    keys, values = torch.randn(2, 1, 1, 200, 64).half()
    x, positions = torch.randn(31, 300), torch.arange(169, 200)

    def run(form, **how):
        linear = {"outputs": 64, "gate": 0, "epsilon": 0.0}
        q = run_op(form, "Linear", linear, x=x, **weight, **how)
        attention = {"heads": 1, "query_offset": 0, "window": 0, "scale": 0.01, "quantized": 1}
        step = {"keys": keys, "values": values, "slots": positions * 0, "positions": positions}
        return run_op(form, "Attention", attention, q=q, **step, **how)

    assert torch.equal(run(pair[0]), run(pair[1], emulated=True))
