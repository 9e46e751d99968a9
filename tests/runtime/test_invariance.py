"""On the CPU kernels, a token's logits have the same bits however it is fed."""

import numpy as np
import pytest

import edgellm
from edgellm.bundle.steps import packed_texts
from edgellm.runtime.backends.libraries import kernel_sets
from edgellm.runtime.slots import Chunk, Slots
from tests.cases import CASES
from tests.encoder_cases import ENCODERS
from tests.support import bundle_logits, mostly_large, pieces, token_ids

# These define a token's result by the others in its chunk.
DEPEND_ON_CHUNKS = {"rope-dynamic", *(name for name, case in CASES.items() if case.chunkings)}
# These differ from another case only in their checkpoint's layout, or in a table's values.
SAME_GRAPH = {"gemma3-tower", "rope-linear", "rope-llama3", "rope-yarn-tuned"}
SAME_GRAPH |= {name for name in CASES if name.endswith("-unused-kv")}
ROWS = [
    (name, precision)
    for name, case in CASES.items()
    for precision in ("fp32", "int4")
    if precision in case.precisions and name not in DEPEND_ON_CHUNKS
]


def beside_others(model, ids):
    """In uneven pieces, between two sequences that prefill and decode."""
    slots, logits, start = Slots(model.engine, 3), [], 0
    for turn, part in enumerate(pieces(ids, [1, 3, 40, 1, len(ids) - 45])):
        end = start + len(part)
        chunks = [
            Chunk(0, turn, [9], turn + 1),
            Chunk(2, start, part, end, len(part)),
            Chunk(1, 7 * turn, ids[-7:], 7 * turn + 7),
        ]
        logits.append(slots.run(chunks)[1:-1])
        start = end
    return np.concatenate(logits)


def without_early_logits(model, ids):
    slots = Slots(model.engine, 1)
    assert slots.run([Chunk(0, 0, ids[:90], len(ids), num_logits=0)]).size == 0
    return slots.run([Chunk(0, 90, ids[90:], len(ids))])[0]


def assert_invariant(folder):
    model, ids = edgellm.load(folder, threads=1), token_ids(200)
    expected = bundle_logits(model, ids)
    assert np.array_equal(bundle_logits(model, ids, [1] * 200), expected)
    assert np.array_equal(beside_others(edgellm.load(folder, threads=3), ids), expected)
    first, second = model.start(), model.start()
    first.feed(ids[:131])
    assert np.array_equal(without_early_logits(model, ids), expected[-1])
    second.restore(first.snapshot())
    assert np.array_equal(second.feed(ids[131:]), expected[-1])
    return model.engine.kernels


@pytest.mark.parametrize(
    ("name", "precision"), mostly_large(ROWS, lambda name, _: name not in SAME_GRAPH)
)
def test_every_decoder(name, precision, bundle):
    assert_invariant(bundle(name, precision))


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4", "fp32+int8-kv"])
@pytest.mark.parametrize("name", ["gemma4-e2b", "jamba"])
def test_every_kernel_set_that_runs_here(name, precision, bundle, monkeypatch):
    for kernels in kernel_sets():
        monkeypatch.setenv("EDGELLM_KERNELS", kernels)
        assert assert_invariant(bundle(name, precision)) == kernels


@pytest.mark.parametrize("name", [name for name, case in ENCODERS.items() if case.quantized])
def test_an_encoder_reads_a_text_alike_alone_and_beside_others(name, bundle):
    model, texts = edgellm.load(bundle(name, "int8")), [token_ids(150), [7], token_ids(13)]

    def encode(batch):
        step = packed_texts(batch, model.manifest.encoding.padding_id)
        return np.hstack(model.engine.encode(step | {"wanted": np.arange(len(step["ids"]))}))

    assert np.array_equal(np.vstack([encode([text]) for text in texts]), encode(texts))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder(name, bundle):
    model, ids = edgellm.load(bundle(name, "int8")), token_ids(140)

    def logits(chunks):
        sequence = model.start(ids)
        return np.vstack([sequence.feed(part, all_logits=True) for part in pieces(ids, chunks)])

    assert np.array_equal(logits([1] * 140), logits([140]))
    long = token_ids(270)
    assert np.array_equal(
        model.start(ids).feed(long), model.start(ids).feed(long, all_logits=True)[-1]
    )


def test_a_seeded_reply_repeats_exactly(bundle):
    model = edgellm.load(bundle("llama-gqa-tied", "int4"))
    options = {"max_tokens": 60, "min_tokens": 60, "temperature": 1, "seed": 1, "logprobs": 0}
    replies = []
    for _ in range(2):
        replies.append(model.generate("the cat and the dog and the cat", **options))
        "".join(replies[-1])
    assert [bool(reply.reused_tokens) for reply in replies] == [False, True]
    assert replies[0].tokens == replies[1].tokens
