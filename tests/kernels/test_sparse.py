"""Sparse attention's kernel and fallback against its definition, and that against a mask."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from edgellm import ops
from edgellm.ops.cache_entries import to_entries
from tests.kernels.single_op import every_form, run_op


@every_form()
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**16),
    tokens=st.integers(1, 9),
    heads=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 5)),
    size=st.sampled_from([1, 7, 16, 40]),
    runs=st.sampled_from([(1, 300), (4, 50), (200, 2)]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.int8]),
    biased=st.booleans(),
)
def test_sparse_attention(form, seed, tokens, heads, size, runs, dtype, biased):
    torch.manual_seed(seed)
    (sets, per_set, group), (count, longest) = heads, runs
    kv_heads = sets * per_set
    keys, values = (to_entries(torch.randn(2, kv_heads, 300, size), dtype) for _ in "kv")
    inputs = {"q": torch.randn(tokens, kv_heads * group * size), "keys": keys, "values": values}
    inputs["slots"] = torch.randint(2, (tokens,))
    inputs["run_starts"] = torch.randint(1000, (tokens, sets, count))  # past the ring buffer's end
    inputs["run_lengths"] = torch.randint(longest + 1, (tokens, sets, count))
    inputs["run_lengths"] *= torch.rand(tokens, sets, 1) < 0.8
    inputs["attention_bias"] = (
        torch.randn(tokens, kv_heads * group * count * longest) if biased else None
    )
    actual = run_op(form, "SparseAttention", {"scale": 0.3}, **inputs)
    assert_close(actual, list(ops.sparse_attention(*inputs.values(), 0.3, 0)), atol=2e-5, rtol=2e-5)


def test_an_entry_counts_as_often_as_it_is_listed():
    torch.manual_seed(0)
    q, keys, values = torch.randn(1, 4), torch.randn(1, 1, 6, 4), torch.randn(1, 1, 6, 4)
    runs = (torch.tensor([[[1, 2, 5]]]), torch.tensor([[[2, 1, 2]]]))
    y, log_sum = ops.sparse_attention(q, keys, values, torch.tensor([0]), *runs, None, 1.0, 0)
    weights = (q @ keys[0, 0].T).exp() * torch.tensor([1, 1, 2, 0, 0, 1])
    assert_close(
        (y, log_sum), (weights @ values[0, 0] / weights.sum(), weights.sum().log().view(1, 1))
    )
