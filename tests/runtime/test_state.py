from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import edgellm
from edgellm import EdgellmError
from edgellm.devices import host
from edgellm.runtime.slots import Chunk, Slots
from tests.cases import SMALL
from tests.support import (
    assert_matches,
    bundle_logits,
    random_model,
    save_tokenizer,
    state_of,
    token_ids,
)


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    """131,072 positions, which would be 1 GB of state."""
    folder = tmp_path_factory.mktemp("long")
    config = {"max_position_embeddings": 131072, "head_dim": 256, "num_key_value_heads": 4}
    random_model("llama", SMALL | config).save_pretrained(folder / "source")
    save_tokenizer(folder / "source")
    return edgellm.export(folder / "source", folder / "bundle", "int8")


def test_state_costs_memory_only_as_it_is_used(long_context, kernels):
    model = edgellm.load(long_context)
    assert edgellm.inspect(long_context).state_bytes.stored == 2**30
    before = psutil.Process().memory_info().rss
    sequence = model.start()
    sequence.feed([1, 2, 3])
    sequence.feed([4])
    "".join(model.chat([{"role": "user", "content": "Hi"}], max_tokens=4))
    assert psutil.Process().memory_info().rss - before < 30e6


def test_a_request_that_cannot_fit_is_refused_with_the_bytes(long_context, monkeypatch):
    sequence = edgellm.load(long_context).start()
    monkeypatch.setattr(host, "available_memory", lambda: 1_000_000)
    with pytest.raises(EdgellmError, match=r"8,192,000 more bytes.* 1,000,000 are available"):
        sequence.feed([1] * 1000)
    assert sequence.length == 0


def test_a_window_keeps_only_its_ring_buffer(bundle):
    model = edgellm.load(bundle("qwen2"))
    entries = {name: t.shape[2] for name, t in state_of(model.start()).tensors.items()}
    ring = 8 + model.manifest.step_tokens - 1
    assert entries == {"keys.0": 1024, "values.0": 1024, "keys.1": ring, "values.1": ring}


def test_a_long_prompt_goes_in_steps_with_logits_only_in_the_last(bundle, monkeypatch):
    model, steps = edgellm.load(bundle()), []
    run = model.engine.run
    monkeypatch.setattr(
        model.engine, "run", lambda step, *rest, **k: (steps.append(step), run(step, *rest, **k))
    )
    model.start().feed(token_ids(600))
    assert [(len(step.ids), len(step.logit_indices)) for step in steps] == [
        (256, 0),
        (256, 0),
        (88, 1),
    ]


@pytest.mark.parametrize(
    "name",
    ["qwen3", "gpt2", "rope-dynamic", "gemma4-e2b", "jamba", "mamba2", "retnet", "s4-low-rank"],
)
def test_one_step_can_mix_prefill_and_decode(name, bundle, kernels):
    model, first, second = edgellm.load(bundle(name)), token_ids(80), token_ids(30)[::-1]
    slots = Slots(model.engine, 3)
    bound, _ = slots.locate(0)

    def step(*parts):
        return slots.run([Chunk(slot, start, ids, start + len(ids)) for slot, start, ids in parts])

    step((2, 0, first[:79]), (0, 0, second[:4]))
    # Sequences of unequal length share a step unpadded, and one that sits it out does not move.
    idle = {name: tensor[[0, 2]] for name, tensor in bound.tensors.items()}
    step((1, 0, [0] * 9))
    assert all(np.array_equal(t[[0, 2]], idle[name]) for name, t in bound.tensors.items())
    logits = step((0, 4, second[4:]), (2, 79, first[79:]))
    assert_matches(logits[0], bundle_logits(model, second, [4, 26])[-1])
    assert_matches(logits[1], bundle_logits(model, first, [79, 1])[-1])
    # A slot that starts again forgets its last sequence.
    assert_matches(step((2, 0, second))[0], bundle_logits(model, second)[-1])


@pytest.mark.parametrize("name", ["mistral", "jamba"])
def test_results_depend_on_neither_the_thread_count_nor_other_sequences(name, bundle):
    folder, ids, chunks = bundle(name, "int4"), token_ids(300), [280] + [1] * 20
    expected = bundle_logits(edgellm.load(folder, threads=1), ids, chunks)
    model = edgellm.load(folder, threads=3)
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(lambda _: bundle_logits(model, ids, chunks), range(8)):
            assert np.array_equal(logits, expected)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "one or more"),
        ([[1, 2]], "flat"),
        ([[1, 2], [3]], "flat"),
        ([1.5], "integers"),
        ([300], "0 to 299"),
        ([-1], "0 to 299"),
        ([1] * 1023, "1,025 tokens do not fit the model's context of 1,024"),
    ],
)
def test_bad_ids_are_refused_and_change_nothing(ids, message, bundle):
    model = edgellm.load(bundle())
    sequence = model.start()
    sequence.feed([5, 6])
    with pytest.raises(EdgellmError, match=message):
        sequence.feed(ids)
    assert_matches(sequence.feed([7]), model.start().feed([5, 6, 7]))


def test_non_finite_logits_raise(bundle, kernels):
    sequence = edgellm.load(bundle()).start()
    sequence.feed([5])
    state_of(sequence).tensors["values.0"][0, 0, 0, 0] = np.inf
    with pytest.raises(EdgellmError, match="not finite"):
        sequence.feed([6])


def test_a_gpu_is_never_silently_replaced_by_the_cpu(bundle):
    with pytest.raises(EdgellmError, match=r"built for cpu\. Rebuild it|CUDA cannot run here"):
        edgellm.load(bundle(), provider="cuda")
