"""No reply starves, and no interruption breaks the model. Waits are counted in steps."""

import itertools
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import edgellm
from edgellm.bundle.state import state_bytes
from edgellm.devices import host
from edgellm.errors import NoRoom, RunFailed
from edgellm.runtime import scheduling
from edgellm.runtime import slots as slots_module
from edgellm.runtime.cache import cache as cache_module
from edgellm.runtime.scheduling.batcher import Batcher
from tests.runtime.test_batching import ScriptedDrafter, letters, read


class Queue:
    """The scheduler's jobs, stepped by hand. Every reader keeps up."""

    def __init__(self, folder, slots=8):
        self.model, self.jobs, self._seeds = edgellm.load(folder), [], itertools.count()
        self.batcher = Batcher(self.model.engine, slots, 0, None)

    def add(self, tokens, new=1):
        prompt = letters(tokens, next(self._seeds))
        job = self.model.generate(prompt, max_tokens=new, min_tokens=new, speculate=False)._job
        job.waiting = True
        self.jobs.append(job)
        return job

    def step(self):
        """Returns how many ended."""
        self.batcher.step(self.jobs)
        ended = [job for job in self.jobs if job.over]
        for job in self.jobs:
            job.unread.clear()
        for job in ended:
            self.batcher.evict(job, save=False)
            self.jobs.remove(job)
        return len(ended)

    def passed_by(self, job, others, new=1):
        """How many end before `job`, while clients send another prompt for each that ends."""
        passed = 0
        while passed < 30 and not job.over:
            for _ in range(self.step() - job.over):
                passed += 1
                self.add(others, new)
        return passed

    def limit_memory(self, tokens, monkeypatch):
        def size(length):
            return state_bytes(self.model.manifest.state, length, self.model.manifest.step_tokens)

        def available():
            return size(tokens) - sum(size(job.fed) for job in self.jobs)

        monkeypatch.setattr(host, "available_memory", available)


@pytest.mark.parametrize("slots", [8, 2])
def test_a_long_prompt_is_served_in_turn(slots, bundle):
    queue = Queue(bundle("retnet"), slots)
    for _ in range(4):
        queue.add(2000)
    # The four before it, and as many tokens of later ones as it has itself.
    assert queue.passed_by(queue.add(6000), others=2000) <= 4 + 3


def test_short_prompts_that_fill_every_step_do_not_stop_a_long_one(bundle):
    queue = Queue(bundle())
    long = queue.add(900)
    for _ in range(8):
        while len(queue.jobs) < 8:
            queue.add(60)
        queue.step()
    assert long.over


@pytest.mark.parametrize("steps_before", [1, 2])
def test_a_short_prompt_waits_one_step_at_most_behind_long_ones(steps_before, bundle):
    queue = Queue(bundle("retnet"))
    queue.add(3000), queue.add(3000)
    for _ in range(steps_before):
        queue.step()
    short = queue.add(20)
    queue.step(), queue.step()
    assert short.over


def test_drafts_leave_room_for_every_reply_and_for_a_prompt(bundle):
    queue = Queue(bundle(), slots=40)
    writers = [queue.add(2, new=200) for _ in range(39)]
    for _ in range(2):
        queue.step()
    for job in writers:
        job.drafter = ScriptedDrafter([5] * 300)
    lengths, prompt = [len(job.ids) for job in writers], queue.add(100)
    queue.step()
    assert all(len(job.ids) > length for job, length in zip(writers, lengths, strict=True))
    assert prompt.fed == 48


def test_a_prompt_that_waits_for_memory_is_not_passed(bundle, monkeypatch):
    queue = Queue(bundle())
    queue.limit_memory(1000, monkeypatch)
    for new in (3, 6):
        queue.add(300, new)
    long = queue.add(900)
    assert queue.passed_by(long, others=300, new=6) == 2
    assert long.error is None


def test_a_prompt_that_can_never_fit_holds_up_no_other(bundle, monkeypatch):
    queue = Queue(bundle())
    queue.limit_memory(500, monkeypatch)
    queue.add(10, new=50)
    long, short = queue.add(900), queue.add(10)
    queue.step()
    assert isinstance(long.error, NoRoom) and short.over and not short.error


def test_a_reply_that_nobody_reads_gives_up_its_memory(bundle, monkeypatch):
    queue = Queue(bundle())
    queue.limit_memory(1000, monkeypatch)
    unread = queue.add(600, new=99)
    while not unread.paused:
        queue.batcher.step(queue.jobs)
    late = queue.add(600)
    for _ in range(4):
        queue.batcher.step(queue.jobs)
    assert late.over and not late.error


def interrupted(call, count):
    """Raises KeyboardInterrupt at the scheduler's `count`-th distinct line. Says whether it did."""
    seen, watched = (
        set(),
        (str(Path(scheduling.__file__).parent), slots_module.__file__, cache_module.__file__),
    )

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(watched):
            return None
        # A line counts again for each caller, since the same one both runs steps and cleans up.
        callers = frame.f_back, frame.f_back.f_back
        seen.add((frame.f_code, frame.f_lineno, *(caller.f_lineno for caller in callers)))
        if len(seen) > count:
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(previous)
    return len(seen) > count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaves_the_model_usable(bundle):
    model, prompt = edgellm.load(bundle("jamba"), threads=1, slots=2), letters(26)
    batcher, options = model.scheduler._batcher, {"temperature": 1, "seed": 1}

    def start(text, tokens):
        return model.generate(text, max_tokens=tokens, min_tokens=tokens, **options)

    expected, failed = read(start("the", 6)).ids, 0
    for count in itertools.count():
        batcher.prefixes.clear()
        read(start(prompt[:9], 1))  # so that a prefix is restored
        bystander, victim = start("the", 6), start(prompt, 3)
        victim._job.drafter = ScriptedDrafter([5] * 40)
        tokens = model.scheduler.tokens(bystander._job, lambda _: None)
        first = next(tokens)
        if not interrupted(lambda victim=victim: read(victim), count):
            break
        victim.close()
        assert not model.scheduler._turn, count
        try:
            assert [first.id, *(token.id for token in tokens)] == expected, count
        except RunFailed:  # it was the bystander's token that was being sampled
            failed += 1
        assert (model.scheduler.load.running, sorted(batcher._free)) == (0, [0, 1]), count
    assert count > 300 and failed <= 5
