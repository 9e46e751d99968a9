"""Rotary has only a fallback, since the kernels take it in."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from edgellm import ops
from tests.kernels.single_op import run_op


@given(heads=st.integers(1, 3), pairs=st.integers(1, 9), rest=st.integers(0, 5))
def test_rotary(heads, pairs, rest):
    torch.manual_seed(0)
    size = 2 * pairs + rest
    x, cos, sin = torch.randn(3, heads * size), torch.randn(3, pairs), torch.randn(3, pairs)
    actual = run_op("0", "Rotary", {"head_size": size}, x=x, cos=cos, sin=sin)
    assert_close(actual, ops.rotary(x, cos, sin, size))
