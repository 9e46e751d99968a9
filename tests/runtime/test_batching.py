"""Reuse, batching and speculation change no reply."""

import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from scipy.stats import chisquare

import edgellm
from edgellm import EdgellmError
from edgellm.runtime.engine import Overflowed
from edgellm.runtime.scheduling.drafts import Lookup
from edgellm.runtime.scheduling.scheduler import Load
from tests.support import edit_json

KINDS = ["llama-gqa-tied", "gemma4-e2b", "mixtral", "jamba", "deepseek-v4"]
NEW = 24
GREEDY = {"max_tokens": NEW, "min_tokens": NEW, "temperature": 0, "logprobs": 0}


def letters(count, seed=0):
    return "".join(np.random.default_rng(seed).choice([*"cdfgijklmnopqrs"], count))


def read(reply):
    "".join(reply)
    return reply


def assert_same(reply, expected, tolerance=0):
    assert reply.ids == expected.ids
    logprobs = ([token.logprob for token in each.tokens] for each in (reply, expected))
    np.testing.assert_allclose(*logprobs, atol=tolerance, rtol=0)


def cold(folder, prompts, **options):
    model = edgellm.load(folder, cache_bytes=0)
    return [read(model.generate(text, speculate=False, **GREEDY | options)) for text in prompts]


def steps_of(model):
    steps, run = [], model.engine.run

    def record(step, *rest, **options):
        steps.append(step)
        return run(step, *rest, **options)

    model.engine.run = record
    return steps


class ScriptedDrafter:
    """Knows the reply, and is wrong about every fifth token."""

    def __init__(self, whole):
        self.whole = [token + (at % 5 == 0) for at, token in enumerate(whole)]

    def propose(self, ids, limit, min_probability):
        return self.whole[len(ids) : len(ids) + limit]


@pytest.mark.parametrize("name", KINDS)
def test_reuse_gives_the_cold_reply(name, bundle):
    long = letters(600)  # past the ring buffers, which hold a step of 256
    prompts = [long[:40], long[:20] + "uv", long, long, long + "uvw", long[:590] + "u"]
    prompts += [long[:100] + "u", long[:100] + "v"]
    model = edgellm.load(bundle(name))
    replies = [read(model.generate(prompt, **GREEDY)) for prompt in prompts]
    for reply, expected in zip(replies, cold(bundle(name), prompts), strict=True):
        assert_same(reply, expected)
    reused = [reply.reused_tokens for reply in replies]
    assert min(reused[3:6]) >= 580
    assert reused[7] >= 100


@pytest.mark.parametrize("name", KINDS)
def test_a_turn_that_appends_feeds_only_what_is_new(name, bundle):
    model = edgellm.load(bundle(name))
    options = {"regex": "[0-9]{30}", "temperature": 0, "speculate": False}
    prompt = letters(300)
    prompt += "".join(model.generate(prompt, **options)) + "cd"
    steps = steps_of(model)
    reply = read(model.generate(prompt, **GREEDY))
    assert reply.reused_tokens >= len(reply.prompt_ids) - 20
    assert steps[0].positions[0] == reply.reused_tokens
    assert_same(reply, cold(bundle(name), [prompt])[0])


@pytest.mark.parametrize("name", KINDS)
def test_batched_replies_are_the_cold_ones(name, bundle, kernels):
    prompts = [letters(length, length) for length in (3, 300, 40, 17, 90)]
    model = edgellm.load(bundle(name), slots=3)
    steps, replies = steps_of(model), [model.generate(prompt, **GREEDY) for prompt in prompts]
    for reply in replies:
        next(reply, None)
    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(read, replies))
    for reply, expected in zip(replies, cold(bundle(name), prompts), strict=True):
        assert_same(reply, expected, 2e-4 if kernels == "0" else 0)
    assert (max(len(set(step.slots)) for step in steps) > 1) == (kernels != "0")


@pytest.mark.parametrize("name", [*KINDS, "retnet"])
def test_speculation_gives_the_cold_reply_in_fewer_steps(name, bundle, monkeypatch):
    prompt = letters(270)
    (expected,) = cold(bundle(name), [prompt])
    model = edgellm.load(bundle(name))
    monkeypatch.setattr(
        model, "_drafter", lambda: ScriptedDrafter(expected.prompt_ids + expected.ids)
    )
    steps = steps_of(model)
    assert_same(read(model.generate(prompt, **GREEDY)), expected)
    assert sum(step.positions[0] >= len(expected.prompt_ids) for step in steps) < NEW / 2


@pytest.mark.parametrize("name", KINDS)
def test_a_draft_model_changes_nothing(name, bundle):
    prompt = letters(300)
    (expected,) = cold(bundle(name), [prompt])
    for draft in (name, "llama-gqa-tied" if name == "jamba" else "jamba"):
        model = edgellm.load(bundle(name), draft=bundle(draft))
        steps = steps_of(model)
        assert_same(read(model.generate(prompt, **GREEDY)), expected)
        assert draft != name or len(steps) <= 4 + NEW / 2


def test_a_draft_with_other_tokens_is_refused(bundle):
    with pytest.raises(EdgellmError, match="another tokenizer"):
        edgellm.load(bundle(), draft=bundle("qwen2"))


def test_sampled_speculation_keeps_the_distribution(bundle, monkeypatch):
    model, prompt, draws = edgellm.load(bundle()), "the", 1500
    ids = model.text.encode(prompt)

    def probabilities(prefix):
        logits = model.start().feed(prefix).astype(np.float64)
        logits[list(model.manifest.generation.stop_ids)] = -np.inf
        best = np.argsort(-logits)[:3]
        return zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    exact = {(): 1.0}
    for _ in range(3):
        exact = {(*k, t): p * q for k, p in exact.items() for t, q in probabilities([*ids, *k])}
    drafter = ScriptedDrafter([])
    drafter.whole = [*ids, *max(exact, key=exact.get)]
    monkeypatch.setattr(model, "_drafter", lambda: drafter)
    options, steps = {"top_k": 3, "max_tokens": 3, "min_tokens": 3}, steps_of(model)
    counts = Counter(
        tuple(read(model.generate(prompt, seed=seed, **options)).ids) for seed in range(draws)
    )
    assert (
        2 * draws < len(steps) < 2.9 * draws
    )  # some draft tokens were accepted, and some were not
    assert chisquare([counts[k] for k in exact], [p * draws for p in exact.values()]).pvalue > 0.01


def test_lookup_copies_a_repeat_and_backs_off_where_it_misses():
    assert Lookup().propose([*range(50), *range(20)], 8, 0.4) == [*range(20, 28)]
    lookup, ids, proposed = Lookup(), [], []
    for number in range(40):  # a long phrase that never goes on in the same way
        for token in [*range(6), 100 + number]:
            ids.append(token)
            if token == 5:
                proposed.append(bool(lookup.propose(ids, 8, 0.4)))
    assert any(proposed[:5])
    assert not any(proposed[20:])


def test_a_long_prompt_is_read_between_the_tokens_of_another_reply(bundle):
    model = edgellm.load(bundle())
    short = model.generate("the", max_tokens=30, min_tokens=30, speculate=False)
    next(short)
    steps = steps_of(model)
    read(model.generate(letters(900), max_tokens=1))
    assert all(len(set(step.slots)) == 2 and len(step.ids) <= 49 for step in steps[:15])


def test_replies_that_nobody_reads_give_up_their_slots(bundle):
    prompts = [letters(30, seed) for seed in range(3)]
    options = {"max_tokens": 120, "min_tokens": 120}
    model = edgellm.load(bundle("jamba"), slots=1)
    replies = [model.generate(prompt, **GREEDY | options) for prompt in prompts]
    for reply in replies:
        next(reply)
    for reply, expected in zip(replies, cold(bundle("jamba"), prompts, **options), strict=True):
        assert_same(read(reply), expected)


def test_a_reply_that_is_dropped_or_cancelled_frees_its_slot(bundle):
    model = edgellm.load(bundle(), cache_bytes=0)
    dropped, cancelled = (model.generate("the", min_tokens=500) for _ in range(2))
    stop = []
    cancelled.cancelled = lambda: bool(stop)
    next(dropped), next(cancelled)
    assert model.scheduler.load.running == 2
    del dropped
    stop.append(True)
    assert read(cancelled).finish_reason is None
    assert model.scheduler.load == Load(0, 0, 0)


@pytest.mark.parametrize("fault", [Overflowed("Too large."), KeyboardInterrupt()])
@pytest.mark.parametrize("name", ["jamba", "reformer"])
def test_one_failing_reply_harms_no_other(name, fault, bundle):
    model, options = edgellm.load(bundle(name)), {"max_tokens": 90, "min_tokens": 90}
    run, poison = model.engine.run, model.text.encode("~")[-1]

    def failing(step, *rest, **named):
        run(step, *rest, **named)  # the state has moved on when the fault is found
        if poison in step.ids[step.positions == 4]:
            raise fault

    model.engine.run = failing
    good = model.generate(letters(20), **GREEDY | options)
    next(good)
    with pytest.raises(type(fault)):
        read(model.generate("cd~", max_tokens=5))
    assert_same(read(good), cold(bundle(name), [letters(20)], **options)[0])
    assert model.scheduler.load.running == 0


def test_prefixes_stay_within_their_budget(bundle):
    probe = edgellm.load(bundle())
    read(probe.generate(letters(100), max_tokens=1))
    model = edgellm.load(bundle(), cache_bytes=int(2.5 * probe.scheduler.load.cached_bytes))

    def reused(seed, length=100):
        return read(model.generate(letters(length, seed), max_tokens=1)).reused_tokens > 50

    assert [reused(seed) for seed in (1, 2, 1, 3, 1, 2)] == [0, 0, 1, 0, 1, 0]
    assert not reused(4, 900)  # too large to keep, so it pushes nothing out
    assert model.scheduler.load.cached_bytes == 2 * probe.scheduler.load.cached_bytes


def test_kv_pages_come_with_tokens_and_go_back_at_the_end(bundle):
    model = edgellm.load(bundle(), cache_bytes=0)
    read(model.generate(letters(900), max_tokens=2))
    gc.collect()

    def resident():
        return psutil.Process().memory_full_info().rss

    replies = [model.generate(letters(900, seed), min_tokens=100) for seed in range(8)]
    for reply in replies:
        next(reply)
    held, sequence = resident(), model.start()
    for reply in replies:
        reply.close()
    freed = held - resident()
    sequence.feed(replies[0].prompt_ids)
    assert freed > 0.8 * 8 * sequence.snapshot().nbytes


def test_dynamic_rope_is_never_reused(own_checkpoint, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    edit_json(own_checkpoint / "config.json", rope_parameters=rope, max_position_embeddings=32)
    model = edgellm.load(edgellm.export(own_checkpoint, tmp_path / "out"))
    read(model.generate(letters(40), max_tokens=2))
    assert read(model.generate(letters(40) + "uv" * 20, max_tokens=2)).reused_tokens == 0


def test_prompts_that_fit_only_one_at_a_time_wait(bundle, monkeypatch):
    model = edgellm.load(bundle(), cache_bytes=0)
    sequence = model.start()
    sequence.feed(model.text.encode(letters(900)))
    room = int(1.2 * sequence.snapshot().nbytes)
    monkeypatch.setattr(edgellm.devices.host, "available_memory", lambda: room)
    first, second = (model.generate(letters(900, seed), max_tokens=1) for seed in range(2))
    loads = []

    def start_second(_):
        if not loads:
            loads.append(None)
            second.cancelled = lambda: loads.append(model.scheduler.load)
            read(second)

    first.on_prefill = start_second
    assert len(read(first).ids) == len(second.ids) == 1
    assert Load(1, 1, 0) in loads[2:]


def test_a_long_prompt_gets_logits_only_for_its_last_token(bundle):
    model = edgellm.load(bundle(), cache_bytes=0)
    steps = steps_of(model)
    read(model.generate(letters(600), max_tokens=1))
    assert len(steps) > 2 and [len(step.logit_indices) for step in steps] == [0] * (
        len(steps) - 1
    ) + [1]
