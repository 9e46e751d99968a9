import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import edgellm
from edgellm import EdgellmError
from edgellm.devices import host
from edgellm.runtime.cache.prefixes import PrefixCache
from edgellm.runtime.slots import Slots
from tests.support import assert_matches, bundle_logits, token_ids

# Growing KV, ring buffers, shared KV, int8 entries, each scan, and all kinds in one state.
KINDS = [(name, "fp32") for name in ("qwen2", "gemma4-e2b", "mamba2", "retnet", "s4-low-rank")]
KINDS += [
    ("mistral", "fp32+int8-kv"),
    ("jamba", "fp32"),
    ("jamba", "int4"),
    ("deepseek-v4", "fp32"),
]


@pytest.mark.parametrize(("name", "precision"), KINDS)
@pytest.mark.parametrize("length", [0, 20, 300])
def test_a_restored_sequence_continues_as_a_cold_one(name, precision, length, bundle, kernels):
    model, ids = edgellm.load(bundle(name, precision)), token_ids(length + 12)
    expected = bundle_logits(model, ids, [length, 12] if length else None)[length:]
    sequence = model.start()
    if length:
        sequence.feed(ids[:length])
    snapshot = sequence.snapshot()
    sequence.feed(token_ids(280)[::-1])  # far enough to overwrite every ring buffer
    other = edgellm.load(bundle(name, precision)).start()
    other.feed([9, 8, 7])
    for target in (sequence, other, sequence):
        target.restore(snapshot)
        assert target.length == snapshot.length == length
        assert np.array_equal(target.feed(ids[length:], all_logits=True), expected)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "jamba"])
def test_chunks_end_in_the_state_of_the_whole_sequence(name, checkpoint, bundle, kernels):
    model, ids = edgellm.load(bundle(name)), token_ids(12)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(checkpoint(name))
        whole = reference(torch.tensor([ids]), use_cache=True)
    layer = whole.cache.layers[0]
    for ends in ([12], [5, 12], range(1, 13)):
        sequence = model.start()
        for end in ends:
            logits = sequence.feed(ids[sequence.length : end])
        assert_matches(logits, whole.logits[0, -1].numpy())
        state = sequence.snapshot().tensors
        scan, inputs = layer.recurrent_states[0], layer.conv_states[0]
        np.testing.assert_allclose(state["scan.0"].ravel(), scan.ravel(), atol=1e-5)
        np.testing.assert_allclose(state["inputs.0"], inputs.squeeze()[:, -3:].T, atol=1e-5)


def test_a_snapshot_holds_only_what_is_in_use(bundle):
    sequence = edgellm.load(bundle("jamba")).start()
    sequence.feed(token_ids(50))
    assert sequence.snapshot().nbytes == edgellm.inspect(bundle("jamba"), 50).state_bytes.stored


def test_refusals_change_nothing(bundle, monkeypatch):
    model = edgellm.load(bundle("jamba"))
    sequence = model.start()
    sequence.feed([5, 6])
    # The same shapes, but other weights.
    for foreign in (edgellm.load(bundle("jamba", "fp16")).start().snapshot(), None):
        with pytest.raises(EdgellmError, match="not a snapshot of this model"):
            sequence.restore(foreign)
    with monkeypatch.context() as patch:
        patch.setattr(host, "available_memory", lambda: 1000)
        with pytest.raises(EdgellmError, match="1,000 are available"):
            sequence.snapshot()
    assert_matches(sequence.feed([7]), model.start().feed([5, 6, 7]))


def test_an_interrupted_step_is_never_taken_twice(bundle, monkeypatch):
    model = edgellm.load(bundle("mamba"))
    sequence, run = model.start(), model.engine.run
    sequence.feed([5, 6])
    snapshot = sequence.snapshot()

    def interrupted(*arguments, **options):
        run(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.engine, "run", interrupted)
        sequence.feed([7])
    for call in (lambda: sequence.feed([7]), sequence.snapshot):
        with pytest.raises(EdgellmError, match="Restore a snapshot"):
            call()
    sequence.restore(snapshot)
    assert_matches(sequence.feed([7]), model.start().feed([5, 6, 7]))


def assert_rolls_back(model):
    slots, ids = Slots(model.engine, 2), token_ids(12)
    slots.make_room(1, 0, len(ids))
    for length in (4, 8):  # the second time, into the same backup
        slots.feed(1, length - 4, ids[length - 4 : length])
        slots.checkpoint(1, length)
        slots.feed(1, length, [9, 8, 7])
        slots.roll_back(1)
    assert_matches(slots.feed(1, 8, ids[8:]), model.start().feed(ids))


def test_rollback_undoes_draft_tokens(bundle):
    assert_rolls_back(edgellm.load(bundle("jamba")))


def test_a_prefix_keeps_all_of_a_gpus_aligned_ring_buffer(bundle):
    model = edgellm.load(bundle("qwen2", "fp32", "cuda"), "cpu")
    sequence, prefixes, ids = model.start(), PrefixCache(model.manifest, 1 << 30), token_ids(271)
    sequence.feed(ids)  # the window is now in the entries that alignment adds
    prefixes.add(ids, sequence.snapshot(), len(ids))
    other = model.start()
    other.restore(prefixes.find(ids).snapshot)
    assert_matches(other.feed([5]), sequence.feed([5]))
