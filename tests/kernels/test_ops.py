"""Each kernel and each fallback against the op's eager definition, on odd sizes."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from edgellm import ops
from edgellm.bundle.steps import packed_texts
from edgellm.ops.cache_entries import from_entries, to_entries
from edgellm.ops.dense import FUNCTIONS
from edgellm.quant.blocks import quantize_activations
from tests.kernels.single_op import every_form, run_op, stored

pytestmark = every_form()
PRECISIONS = ["fp32", "fp16", "int8", "int5", "int4"]
seeds = st.integers(0, 2**16)


def plain(outputs):
    return {"outputs": outputs}


@pytest.mark.parametrize("precision", PRECISIONS)
@given(
    seed=seeds,
    tokens=st.just(1) | st.integers(1, 20) | st.integers(125, 135),
    inputs=st.integers(1, 200),
    width=st.integers(1, 70),
    gate=st.sampled_from([0, ops.SILU, ops.GELU_TANH, ops.GELU]),
    extras=st.sets(st.sampled_from(["bias", "norm", "residual"])),
)
@example(seed=0, tokens=1, inputs=2100, width=69, gate=0, extras=set())
def test_linear(form, precision, seed, tokens, inputs, width, gate, extras):
    torch.manual_seed(seed)
    width = 16 * (width % 5 + 1) if gate else width
    outputs = 2 * width if gate else width
    given_weight, weight = stored(torch.randn(outputs, inputs) * inputs**-0.5, precision)
    x = torch.randn(tokens, inputs)
    bias = torch.randn(outputs) if "bias" in extras else None
    norm = torch.randn(inputs) if "norm" in extras else None
    residual = torch.randn(tokens, width) if "residual" in extras else None

    def finish(activations):
        y = ops.linear(activations, weight, bias)
        y = ops.gate(y, gate) if gate else y
        return y if residual is None else y + residual

    attributes = {"outputs": outputs, "gate": gate, "epsilon": 1e-3}
    actual = run_op(
        form, "Linear", attributes, x=x, bias=bias, norm=norm, residual=residual, **given_weight
    )
    normed = x if norm is None else ops.rms_norm(x, norm, 1e-3)
    if precision in {"int4", "int5"} or (precision == "int8" and form == "0"):
        # A value on a boundary may round either way, so rows need only mostly agree.
        errors = (actual - finish(quantize_activations(normed))).abs().amax(1)
        exact = (actual - finish(normed)).abs().amax(1)
        assert torch.minimum(errors, exact).median() < 1e-4 or tokens < 4
        assert errors.max() < 0.02 or exact.max() < 1e-4
    else:
        tolerance = 1e-3 if precision == "int8" else 2e-5
        assert_close(actual, finish(normed), atol=tolerance, rtol=tolerance)


@given(seed=seeds, tokens=st.just(1) | st.integers(1, 20), inputs=st.integers(1, 200))
def test_coarse_activations_have_eight_bits_or_on_avx2_seven(form, seed, tokens, inputs):
    torch.manual_seed(seed)
    given_weight, weight = stored(torch.randn(21, inputs) * inputs**-0.5, "int8")
    x = torch.randn(tokens, inputs)
    x[0] = x[0].sign()  # the largest products that there can be
    actual = run_op(form, "Linear", plain(21) | {"coarse": 1}, x=x, **given_weight)
    errors = (
        (actual - quantize_activations(x, 64 if form == "avx2" else 127) @ weight.T).abs().amax(1)
    )
    # A value on a boundary may round either way.
    assert errors.min() < 1e-4 and errors.max() < 0.03


@given(
    seed=seeds,
    tokens=st.integers(1, 40),
    width=st.integers(2, 90),
    norm=st.sampled_from([None, "rms", "layer"]),
    extras=st.sets(st.sampled_from(["factor", "residual", "post_scale"])),
)
def test_what_follows_a_matmul(form, seed, tokens, width, norm, extras):
    torch.manual_seed(seed)
    x, weight, wide = torch.randn(tokens, 9), torch.randn(width, 9), torch.randn(tokens, width + 5)
    inputs = {"factor": wide, "residual": torch.randn(tokens, width)}
    inputs |= {"post_scale": torch.randn(1) if norm else None}
    inputs = {name: inputs[name] for name in sorted(extras)}
    inputs["post_norm"] = torch.randn(width) if norm else None
    inputs["post_bias"] = torch.randn(width) if norm == "layer" else None
    attributes = plain(width) | {"activation": ops.SILU, "scale": 0.3, "factor_offset": 3}
    attributes |= {"centered": int(norm == "layer"), "post_epsilon": 0.1}
    actual = run_op(form, "Linear", attributes, x=x, weight=weight, **inputs)

    y = ops.activation(x @ weight.T, ops.SILU) * 0.3 * (wide[:, 3:-2] if "factor" in extras else 1)
    y = ops.rms_norm(y, inputs["post_norm"], 0.1) if norm == "rms" else y
    y = y + inputs.get("residual", 0)
    if norm == "layer":
        y = torch.layer_norm(y, [width], inputs["post_norm"], inputs["post_bias"], 0.1)
    y = y * inputs["post_scale"] if norm and "post_scale" in extras else y
    assert_close(actual, y, atol=2e-5, rtol=2e-5)


@given(
    seed=seeds,
    tokens=st.integers(1, 70),
    count=st.integers(1, 70),
    renormalize=st.booleans(),
    normed=st.booleans(),
)
def test_router(form, seed, tokens, count, renormalize, normed):
    torch.manual_seed(seed)
    x, weight, top = torch.randn(tokens, 20), torch.randn(count, 20) / 4, seed % count + 1
    x[0] = 0  # all its scores are equal
    norm = torch.randn(20) if normed else None
    attributes = {"top": top, "renormalize": int(renormalize), "epsilon": 0.1, "scale": 0.5}
    expert_ids, routing_weights = run_op(form, "Router", attributes, x=x, weight=weight, norm=norm)
    x = ops.rms_norm(x, norm, 0.1) if normed else x
    scores = x @ weight.T
    assert_close(scores.gather(1, expert_ids), scores.topk(top).values)
    assert expert_ids[0].tolist() == list(range(top))
    assert_close(routing_weights, ops.moe.router(x, weight, top, int(renormalize), 0.5)[1])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise(form, name):
    x = torch.cat([torch.linspace(-20, 20, 9001), torch.logspace(-8, 0, 50)])
    x = x.abs() + 1e-9 if name in {"Log", "Sqrt"} else x
    expected = ops.dense.elementwise(x.double(), FUNCTIONS.index(name)).float()
    actual = run_op(form, "Elementwise", {"function": FUNCTIONS.index(name)}, x=x[None, :, None])
    assert_close(actual, expected[None, :, None], atol=3e-6, rtol=3e-6)


@given(
    seed=seeds,
    batch=st.sampled_from([(), (3,), (2, 2)]),
    sizes=st.tuples(*[st.integers(1, 70)] * 3),
)
@settings(max_examples=20)
def test_batch_matmul(form, seed, batch, sizes):
    torch.manual_seed(seed)
    a, b = torch.randn(*batch, *sizes[:2]), torch.randn(*batch * (seed % 2), *sizes[1:])
    assert_close(run_op(form, "BatchMatmul", {}, a=a, b=b), a @ b, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("kind", [ops.SILU, ops.GELU_TANH, ops.RELU, ops.GELU])
def test_activations_keep_their_precision(form, kind):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e6, 1e6])])[:, None]
    actual = run_op(form, "Linear", plain(1) | {"activation": kind}, x=x, weight=torch.ones(1, 1))
    assert_close(actual, ops.activation(x, kind), atol=3e-6, rtol=3e-6)


@given(
    seed=seeds,
    heads=st.integers(1, 3),
    size=st.integers(1, 40),
    lengths=st.lists(st.integers(1, 12) | st.integers(100, 160), min_size=1, max_size=3),
    kind=st.sampled_from(["plain", "cross", "shared bias", "query bias", "both bias"]),
)
def test_full_attention(form, seed, heads, size, lengths, kind):
    torch.manual_seed(seed)
    step = {
        name: torch.from_numpy(x) for name, x in packed_texts([[0] * n for n in lengths]).items()
    }
    rows, width, starts, spans = sum(lengths), heads * size, step["starts"], step["spans"]
    if kind == "cross":
        asking = torch.randint(rows, (7,)).sort().values
        starts, spans = starts[asking], spans[asking]
    q, kv = torch.randn(len(starts), width), torch.randn(rows, 2 * width + 1)
    relative = dict.fromkeys(["buckets", "query_bias", "key_bias"])
    if "bias" in kind:
        relative["buckets"] = torch.randint(5, (21,)).float()
        relative["query_bias"] = torch.randn(1 if "shared" in kind else rows, heads * 5)
        relative["key_bias"] = torch.randn(rows, heads * 5) if "both" in kind else None
    attributes = {"heads": heads, "head_size": size, "scale": 0.3}
    attributes |= {"query_offset": 0, "key_offset": 1, "value_offset": width + 1}
    actual = run_op(
        form, "FullAttention", attributes, q=q, k=kv, v=kv, starts=starts, spans=spans, **relative
    )
    k, v = kv[:, 1:].chunk(2, dim=1)
    expected = ops.full_attention(q, k, v, starts, spans, *relative.values(), heads, 0.3)
    assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "int5", "int4"])
@pytest.mark.parametrize("tokens", [1, 12])
def test_extreme_codes_do_not_overflow(form, precision, tokens):
    weight = torch.tensor([[1.0] * 64, [-1.0] * 64, [-1.0] + [1.0] * 31 + [1.0, -1.0] * 16])
    given_weight, values = stored(weight, precision)
    for x in (torch.ones(tokens, 64), -torch.ones(tokens, 64)):
        actual = run_op(form, "Linear", plain(3), x=x, **given_weight)
        assert_close(actual, x @ values.T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("precision", PRECISIONS)
@given(seed=seeds, rows=st.integers(1, 70), width=st.integers(1, 100), tokens=st.integers(1, 40))
def test_embedding(form, precision, seed, rows, width, tokens):
    torch.manual_seed(seed)
    given_weight, table = stored(torch.randn(rows, width), precision)
    ids = torch.randint(rows, (tokens,))
    actual = run_op(form, "Embedding", {"rows": rows, "width": width}, ids=ids, **given_weight)
    assert torch.equal(actual, ops.embedding(ids, table))


@given(seed=seeds, tokens=st.integers(1, 90), heads=st.integers(1, 5), size=st.integers(1, 70))
def test_rms_norm(form, seed, tokens, heads, size):
    torch.manual_seed(seed)
    x, weight = torch.randn(tokens, heads * size) * 1e5, torch.randn(size)
    actual = run_op(form, "RmsNorm", {"epsilon": 1e-5}, x=x, weight=weight)
    assert_close(actual, ops.rms_norm(x, weight, 1e-5))
    residual = torch.randn_like(x)
    added = run_op(form, "RmsNorm", {"epsilon": 1e-5}, x=x, weight=weight, residual=residual)
    assert_close(added, actual + residual)


@given(
    seed=seeds,
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    size=st.integers(2, 40) | st.sampled_from([64, 128]),
    window=st.just(0) | st.integers(1, 200),
    sequences=st.lists(
        st.tuples(st.integers(0, 400), st.just(1) | st.integers(1, 60)), min_size=1, max_size=3
    ),
    rotated=st.sampled_from([0, 2, 4]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.int8]),
)
def test_store_and_attend(form, seed, kv_heads, group, size, window, sequences, rotated, dtype):
    """One step that mixes the prefill and decode of several sequences, in shuffled slots."""
    torch.manual_seed(seed)
    order = torch.randperm(len(sequences) + 1)
    slots = torch.cat([order[i].repeat(count) for i, (_, count) in enumerate(sequences)])
    positions = torch.cat([torch.arange(start, start + count) for start, count in sequences])
    longest = max(count for _, count in sequences)
    capacity = window + longest - 1 if window else int(positions.max()) + 1
    keys, values = to_entries(torch.randn(2, len(order), kv_heads, capacity, size), dtype)
    widths = [kv_heads * group * size, kv_heads * size, kv_heads * size]
    qkv = torch.randn(len(slots), sum(widths))
    q, k, v = qkv.split(widths, dim=1)
    norms = {f"{name}_norm": torch.rand(size) + 0.5 if seed % 3 == 1 else None for name in "qkv"}
    if seed % 3 == 1:
        q, k = ops.rms_norm(q, norms["q_norm"], 0.1), ops.rms_norm(k, norms["k_norm"], 0.1)
        v = ops.rms_norm(v, norms["v_norm"], 0.1)
    q_norm, cos, sin = norms.pop("q_norm"), None, None
    if rotated:
        angles = torch.randn(len(slots), max(1, size // rotated))
        cos, sin = angles.cos(), angles.sin()
        q, k = ops.rotary(q, cos, sin, size), ops.rotary(k, cos, sin, size)
    step = {"slots": slots, "positions": positions, "cos": cos, "sin": sin}

    offsets = {"key_offset": widths[0], "value_offset": widths[0] + widths[1], "epsilon": 0.1}
    caches = {"keys": keys, "values": values}
    actual = run_op(form, "StoreKv", offsets, k=qkv, v=qkv, **caches, **step, **norms)
    keys, values = ops.store_kv(k, v, keys, values, slots, positions)
    if dtype == torch.int8:
        for entries, expected in zip(actual, (keys, values), strict=True):
            # On a boundary, a code or an exponent may round the other way.
            assert_close(from_entries(entries), from_entries(expected), atol=0.05, rtol=0)
            assert (entries != expected).sum() <= 33
    else:
        assert_close(actual[0], keys)
        assert_close(actual[1], values, **({} if seed % 3 == 1 else {"atol": 0, "rtol": 0}))

    attributes = {"heads": kv_heads * group, "query_offset": 0, "window": window, "scale": 0.3}
    attributes["epsilon"], step["q_norm"] = 0.1, q_norm
    bias = {
        "buckets": torch.randint(4, (31,)).float(),
        "query_bias": torch.randn(1, kv_heads * group * 4),
    }
    bias = bias if seed % 2 else {}
    actual = run_op(form, "Attention", attributes, q=qkv, keys=keys, values=values, **step, **bias)
    expected = ops.attention(q, keys, values, slots, positions, 0.3, window, *bias.values())
    assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@given(
    seed=seeds,
    size=st.sampled_from([8, 40, 64, 256]),
    length=st.integers(40, 300),
    tokens=st.integers(1, 40),
    sharpness=st.sampled_from([0.01, 1.0, 8.0]),
)
@settings(max_examples=20)
def test_quantized_attention_errs_about_as_a_float16_cache_does(
    form, seed, size, length, tokens, sharpness
):
    torch.manual_seed(seed)
    exact = torch.randn(2, 1, 1, length, size) * torch.randn(2, 1, 1, length, 1).div(2).exp()
    exact[0, ..., :2] *= 8  # real keys have outlying channels
    keys, values = exact.half()
    q, positions = torch.randn(tokens, 3 * size), torch.arange(length - tokens, length)
    step, scale = {"slots": positions * 0, "positions": positions}, sharpness * size**-0.5
    attributes = {"heads": 3, "query_offset": 0, "window": 0, "scale": scale, "quantized": 1}
    actual = run_op(form, "Attention", attributes, q=q, keys=keys, values=values, **step)
    expected = ops.attention(q, keys, values, *step.values(), scale, 0)
    unquantized = ops.attention(q, *exact, *step.values(), scale, 0)
    # Where attention is flat, a span's 128 weights have 8 bits each.
    allowed = 2 * (expected - unquantized).norm() if sharpness >= 1 else 2e-3 * expected.norm()
    assert (actual - expected).norm() < allowed


def test_every_float16_survives_both_conversions(form):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    zero = torch.zeros(1, dtype=torch.int64)
    wide = run_op(form, "Embedding", {"rows": 1, "width": 2**16}, ids=zero, weight=halves[None])
    assert_close(wide[0], halves.float(), atol=0, rtol=0, equal_nan=True)

    ties = (wide + wide.roll(1)) / 2
    x = torch.cat([wide, ties, wide * 1.0003, torch.tensor([[65519.0, 65520.0, 1e9]])], dim=1)
    cache = torch.zeros(1, 1, 1, x.shape[1], dtype=torch.float16)
    step = {"keys": cache, "values": cache, "slots": zero, "positions": zero}
    _, narrow = run_op(form, "StoreKv", {"key_offset": 0, "value_offset": 0}, k=x, v=x, **step)
    assert_close(narrow.flatten(), x[0].half(), atol=0, rtol=0, equal_nan=True)


def test_int8_entries_cover_the_range_of_float16_and_never_hide_an_overflow(form):
    torch.manual_seed(0)
    peaks = torch.tensor([0, 1e-4, 1, 5e4, 1e6, torch.inf, torch.nan])
    x = torch.rand(7, 32) * peaks.nan_to_num(1, 1)[:, None]
    x[:, 3] = -peaks
    cache, zero = torch.zeros(1, 7, 1, 33, dtype=torch.int8), torch.zeros(1, dtype=torch.int64)
    step = {"keys": cache, "values": cache, "slots": zero, "positions": zero}
    flat = x.view(1, -1)
    _, entries = run_op(
        form, "StoreKv", {"key_offset": 0, "value_offset": 0}, k=flat, v=flat, **step
    )

    attributes = {"heads": 7, "query_offset": 0, "window": 0, "scale": 1.0}
    read = run_op(
        form, "Attention", attributes, q=torch.zeros(1, 224), **step | {"values": entries}
    )
    for values in (read.view(7, 32), from_entries(to_entries(x, torch.int8))):
        assert ((values - x)[:4].abs().amax(1) <= peaks[:4] / 230).all()
        assert values[4:].isnan().all()
