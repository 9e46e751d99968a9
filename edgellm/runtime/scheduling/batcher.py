"""The scheduling policy: which replies get a slot, and what each step of the graph holds.

It knows nothing of threads, and only one is in here at a time.
"""

from contextlib import suppress
from typing import NamedTuple

from edgellm.devices import host
from edgellm.errors import EdgellmError, RunFailed
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS
from edgellm.runtime.cache.prefixes import PrefixCache, can_rewind
from edgellm.runtime.cache.state import Source
from edgellm.runtime.engine import Engine, Logits
from edgellm.runtime.scheduling.job import Job
from edgellm.runtime.slots import Chunk, Slots

_MAX_DRAFT_TOKENS = 11
_SHARED_PREFILL = 48  # the prompt tokens in a step that other replies wait for
# The next turn may render the end of this prompt in another way.
_TEMPLATE_TOKENS = 16


class _Part(NamedTuple):
    """One job's share of a step."""

    job: Job
    chunk: Chunk
    draft: list[int]


class Batcher:
    def __init__(self, engine: Engine, count: int, budget: int, source: Source | None) -> None:
        self._manifest = engine.manifest
        # The fallbacks would copy every slot's state in each step.
        self._slots = Slots(engine, count, source, apart=not engine.native)
        self._min_draft_tokens = EXECUTION_PROVIDERS[engine.provider].min_draft_tokens
        self._count = count
        self._free = list(reversed(range(count)))
        self._bytes = self._slots.bytes_for
        self._oldest_first = False
        self.prefixes = PrefixCache(engine.manifest, budget)

    def step(self, jobs: list[Job]) -> None:
        """Advance the jobs that have a slot or can get one. They are in order of arrival."""
        for job in jobs:
            if job.slot is None and not job.paused and not job.over and self._finds_slot(job, jobs):
                if self._waits_for_memory(job, jobs):
                    break  # or later, shorter prompts could keep the memory for ever
                self._admit(job)
        parts = self._plan([j for j in jobs if j.slot is not None and not (j.paused or j.over)])
        if parts:
            self._run(parts)

    def reset(self, jobs: list[Job]) -> None:
        """Recover from an exception at any point. Every job is fed again from its ids."""
        for job in jobs:
            if job.slot is not None:
                job.drafter = None  # it may be half changed
            job.leave_slot()
            if job.sampling and not job.error:
                job.error = RunFailed(
                    "Another reply's reader was interrupted while it sampled a token for this one. "
                    "Ask again."
                )
        for slot in range(self._count):
            self._slots.release(slot)
        self._free = list(reversed(range(self._count)))

    def evict(self, job: Job, *, save: bool) -> None:
        if (slot := job.slot) is None:
            return
        if save:
            self._save_prefix(job)
        job.leave_slot()
        self._free.append(slot)
        self._slots.release(slot)

    def _finds_slot(self, job: Job, jobs: list[Job]) -> bool:
        if not self._free and job.waiting and (idle := _idle(jobs)):
            self.evict(idle[0], save=True)
        return bool(self._free)

    def _waits_for_memory(self, job: Job, jobs: list[Job]) -> bool:
        """Whether it does not fit now, but will once the others have ended."""
        running = [other for other in jobs if other.slot is not None and not other.over]
        if not running:
            return False
        needed = self._bytes(len(job.ids))
        free = host.available_memory()
        # Free memory does not yet show the pages that other prompts are about to touch.
        owed = sum(self._bytes(len(other.ids)) - self._bytes(other.fed) for other in running)
        held = self.prefixes.nbytes + sum(self._bytes(other.fed) for other in running)
        if not free - owed < needed <= free + held:
            return False
        self.prefixes.clear()
        for other in _idle(jobs):
            self.evict(other, save=False)
        return True

    def _admit(self, job: Job) -> None:
        job.slot = self._free.pop()
        length = len(job.ids)
        try:
            # The last token is always fed, since its logits are not kept.
            match = self.prefixes.find(job.ids[:-1])
            self._make_room(job, length)
            if match.snapshot:
                self._slots.restore(job.slot, match.snapshot)
                job.fed = match.snapshot.length
                job.written = match.written
        except Exception as error:  # a device's allocator raises its runtime's own
            job.error = error
            return
        if length == job.selector.prompt_tokens:
            job.reused = job.fed
        lengths = {match.shared, length - _TEMPLATE_TOKENS} if self.prefixes.budget else set()
        end = length + job.selector.left + _MAX_DRAFT_TOKENS
        job.snapshot_at = sorted(
            at for at in lengths if at > job.fed and not can_rewind(self._manifest, at, end)
        )

    def _make_room(self, job: Job, tokens: int) -> None:
        assert job.slot is not None
        try:
            self._slots.make_room(job.slot, job.fed, tokens)
        except EdgellmError:
            self.prefixes.clear()
            self._slots.make_room(job.slot, job.fed, tokens)

    def _save_prefix(self, job: Job) -> None:
        assert job.slot is not None
        ids = job.ids[: job.fed]
        if self.prefixes.make_room(ids, job.written):
            with suppress(Exception):  # memory is short, here or on the device
                self.prefixes.add(ids, self._slots.snapshot(job.slot, job.fed), job.written)

    def _plan(self, jobs: list[Job]) -> list[_Part]:
        """Decoding goes first, and prefill gets what is left of the step."""
        room = self._manifest.step_tokens
        parts: list[_Part] = []
        # A draft token costs as much as any other, and a fuller step has less to spare.
        min_probability = len(jobs) / (len(jobs) + (0.6 if self._slots.is_recurrent else 1.5))
        decoding: list[Job] = []
        prompts: list[Job] = []
        for job in jobs:
            # A recurrent model takes a few tokens again after a wrong draft.
            short = job.unfed <= _MAX_DRAFT_TOKENS + 1
            (decoding if short and job.fed >= job.selector.prompt_tokens else prompts).append(job)
        reserved = len(decoding) + (min(_SHARED_PREFILL, room // 2) if prompts else 0)
        for job in decoding:
            reserved -= 1  # what drafts must leave for the jobs after this one
            room -= self._add_part(parts, job, max(1, room - reserved), min_probability)
            if room <= 0:
                return parts
        if prompts:
            # The shortest first gives quick first tokens, but alone it would starve a long prompt.
            self._oldest_first = not self._oldest_first
            if not self._oldest_first:
                prompts.sort(key=lambda job: job.unfed)
            room = min(room, _SHARED_PREFILL) if parts else room
            for job in prompts:
                if room > 0:
                    room -= self._add_part(parts, job, room, min_probability)
        return parts

    def _add_part(self, parts: list[_Part], job: Job, room: int, min_probability: float) -> int:
        """Returns the tokens that it takes of the step."""
        try:
            parts.append(self._part(job, room, min_probability))
        except Exception as error:
            job.error = error
            return 0
        return len(parts[-1].chunk.ids)

    def _part(self, job: Job, room: int, min_probability: float) -> _Part:
        assert job.slot is not None
        length = len(job.ids)
        draft: list[int] = []
        if job.drafter and job.unfed == 1:
            limit = min(_MAX_DRAFT_TOKENS, room - 1, job.selector.left - 1)
            draft = job.drafter.propose(job.ids, limit, min_probability)
            draft = draft if len(draft) >= self._min_draft_tokens else []
        if self._manifest.whole_feeds:  # the prompt at once, and then each token alone
            length = max(job.selector.prompt_tokens, job.fed + 1)
            room = length - job.fed
        self._make_room(job, length + len(draft))
        ids = job.ids[job.fed : min([job.fed + room, *job.snapshot_at])] + draft
        if draft:
            self._slots.checkpoint(job.slot, job.fed)
        return _Part(job, Chunk(job.slot, job.fed, ids, length + len(draft), 1 + len(draft)), draft)

    def _run(self, parts: list[_Part]) -> None:
        try:
            logits = self._slots.run([part.chunk for part in parts])
        except EdgellmError as error:
            self._isolate(parts, error)
            return
        for part in parts:
            count = part.chunk.logit_rows
            rows, logits = logits[:count], logits[count:]
            try:
                self._accept(part, rows)
            except Exception as error:
                part.job.error = error

    def _isolate(self, parts: list[_Part], error: EdgellmError) -> None:
        """Find whose fault a step was, by feeding each sequence again, alone and with no draft."""
        if len(parts) == 1 and not parts[0].draft:
            parts[0].job.error = error
            return
        for job in (part.job for part in parts):
            assert job.slot is not None
            self._slots.release(job.slot)
            job.fed = 0
            job.snapshot_at = []
            try:
                self._make_room(job, len(job.ids))
                first = job.selector.prompt_tokens if self._manifest.whole_feeds else len(job.ids)
                logits = self._slots.feed(job.slot, 0, job.ids[:first])
                for at in range(first, len(job.ids)):
                    logits = self._slots.feed(job.slot, at, job.ids[at : at + 1])
                job.fed = job.written = len(job.ids)
                job.sample(logits)
            except Exception as fault:
                job.error = fault

    def _accept(self, part: _Part, logits: Logits) -> None:
        job, chunk, draft = part
        job.written = max(job.written, chunk.start + len(chunk.ids))
        job.fed += len(chunk.ids) - len(draft)
        if job.snapshot_at and job.snapshot_at[0] == job.fed:
            del job.snapshot_at[0]
            self._save_prefix(job)
        if job.unfed:
            return
        for row, draft_token in zip(logits, [*draft, None], strict=True):
            job.sample(row)
            if job.ids[-1] != draft_token or job.selector.done:
                break
            job.fed += 1
        if self._slots.is_recurrent and job.fed < chunk.start + len(chunk.ids):
            self._slots.roll_back(chunk.slot)
            job.fed = chunk.start


def _idle(jobs: list[Job]) -> list[Job]:
    """Those that hold a slot, though nobody is reading them."""
    return [job for job in jobs if job.slot is not None and job.paused]
