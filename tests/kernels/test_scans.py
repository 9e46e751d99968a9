"""The recurrent kernels and fallbacks against the ops' eager definitions, on odd sizes."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from edgellm import ops
from edgellm.ops.schema import SCHEMAS
from tests.kernels.single_op import every_form, run_op

pytestmark = every_form("cuda")
seeds, token_counts = st.integers(0, 2**16), st.just(1) | st.integers(1, 40)
some = settings(max_examples=40)


def recurrence(tokens, channels, *state):
    """Interleaved tokens of up to three sequences, some new and some with a past."""
    slots = torch.randint(3, (tokens,))
    turns = (functional.one_hot(slots, 3).cumsum(0) - 1).gather(1, slots[:, None])[:, 0]
    positions = turns + 7 * torch.randint(2, (3,))[slots]
    x, state = torch.randn(tokens, channels), torch.randn(4, *state)
    return {"x": x, "state": state, "slots": slots, "positions": positions}


def widened(x, offset):
    return None if x is None else functional.pad(x, (offset, 2), value=torch.nan)


def assert_both_match(actual, expected):
    assert_close(actual, list(expected), atol=1e-4, rtol=1e-4)


@some
@given(
    seed=seeds,
    tokens=token_counts,
    channels=st.integers(1, 40) | st.just(1100),
    width=st.integers(2, 5),
    activation=st.integers(0, 3),
    biased=st.booleans(),
)
def test_causal_conv(form, seed, tokens, channels, width, activation, biased):
    torch.manual_seed(seed)
    inputs = recurrence(tokens, channels, width - 1, channels)
    inputs |= {
        "taps": torch.randn(width, channels),
        "bias": torch.randn(channels) if biased else None,
    }
    attributes = {"x_offset": 3, "activation": activation}
    actual = run_op(form, "CausalConv", attributes, **inputs | {"x": widened(inputs["x"], 3)})
    assert_both_match(actual, ops.causal_conv(*inputs.values(), activation))


@some
@given(
    seed=seeds,
    tokens=token_counts,
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 30), st.just(1) | st.integers(1, 9)),
    size=st.just(16) | st.integers(1, 35),
    extras=st.sets(
        st.sampled_from(["decays", "steps", "step_bias", "skip", "gate", "limits", "rank"])
    ),
)
@example(seed=0, tokens=9, sizes=(1, 300, 1), size=16, extras={"decays", "steps", "skip", "gate"})
def test_selective_scan(form, seed, tokens, sizes, size, extras):
    torch.manual_seed(seed)
    groups, heads, channels = torch.tensor(sizes).cumprod(0).tolist()
    inputs = recurrence(tokens, channels, channels, size)
    inputs["a"] = -torch.randn(heads, size if "decays" in extras else 1).exp()
    inputs |= {name: torch.randn(tokens, groups * size) / 3 for name in "bc"}
    optional = {"steps": (tokens, heads), "step_bias": (heads,), "skip": (heads,)}
    for name, shape in (optional | {"gate": (tokens, channels)}).items():
        inputs[name] = 2 * torch.randn(shape) if name in extras else None
    low, high = (0.2, 1.5) if "limits" in extras else (0.0, torch.inf)

    given_inputs, rank = dict(inputs), 5 * ({"steps", "rank"} <= extras and form != "cuda")
    if rank:
        given_inputs |= {"steps": torch.randn(tokens, rank), "weight": torch.randn(heads, rank)}
        inputs["steps"] = given_inputs["steps"] @ given_inputs["weight"].T

    offsets = dict(zip(SCHEMAS["SelectiveScan"].offsets, range(5), strict=True))
    attributes = {f"{name}_offset": offset for name, offset in offsets.items()}
    actual = run_op(
        form,
        "SelectiveScan",
        attributes | {"groups": groups, "rank": rank, "low": low, "high": high},
        **given_inputs
        | {name: widened(given_inputs[name], offset) for name, offset in offsets.items()},
    )
    assert_both_match(actual, ops.selective_scan(*inputs.values(), low, high))


def test_the_step_keeps_its_precision_from_tiny_to_huge(form):
    steps, ones = torch.linspace(-60, 200, 521)[None], torch.ones(1, 1)
    attributes = {f"{name}_offset": 0 for name in SCHEMAS["SelectiveScan"].offsets}
    y, _ = run_op(
        form,
        "SelectiveScan",
        attributes | {"groups": 1, "rank": 0, "low": 0.0, "high": torch.inf},
        **{"x": torch.ones(1, 521), "state": torch.zeros(1, 521, 1), "a": -torch.ones(521, 1)},
        **{"slots": torch.tensor([0]), "positions": torch.tensor([0])},
        **{"b": ones, "c": ones, "steps": steps},
    )
    assert_close(y, functional.softplus(steps), atol=0, rtol=1e-5)


@some
@given(
    seed=seeds,
    tokens=token_counts,
    channels=st.integers(1, 40),
    modes=st.integers(1, 20),
    rank=st.integers(0, 3),
)
def test_modal_scan(form, seed, tokens, channels, modes, rank):
    torch.manual_seed(seed)
    inputs = recurrence(tokens, channels, channels, 2 * modes)
    inputs["system"] = (torch.rand(channels, 3 + 2 * rank, 2 * modes) - 0.5) * modes**-0.5
    assert_both_match(run_op(form, "ModalScan", {}, **inputs), ops.modal_scan(*inputs.values()))
