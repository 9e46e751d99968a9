"""Packing many replies into each step of the graph. Only one thread is in here at a time."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from edgellm.bundle.state import state_bytes
from edgellm.devices import host
from edgellm.errors import EdgellmError, RunFailed
from edgellm.runtime.cache.prefixes import Prefixes, rewinds
from edgellm.runtime.cache.slots import Chunk, Slots
from edgellm.runtime.cache.state import Snapshot, Source
from edgellm.runtime.engine import Engine, Logits
from edgellm.runtime.scheduling.job import Job

_LONGEST_DRAFT = 11
# A step with guesses is no CUDA graph, and takes as long as two to four that are.
_SHORTEST_CUDA_DRAFT = 4
_SHARED_PREFILL = 48  # the prompt tokens in a step that other replies wait for
# The next turn may render the end of this prompt in another way.
_TEMPLATE_TOKENS = 16


@dataclass(frozen=True)
class _Part:
    job: Job
    feed: Chunk
    draft: list[int]
    mark: Snapshot | None = None  # to go back to, if the draft is wrong


class Stepper:
    def __init__(self, engine: Engine, count: int, budget: int, source: Source | None) -> None:
        self._manifest = engine.manifest
        # The function bodies would copy every slot's state in each step.
        self._slots = Slots(engine, count, source, apart=not engine.native)
        self._shortest_draft = _SHORTEST_CUDA_DRAFT if engine.provider == "cuda" else 1
        self._count, self._free = count, list(reversed(range(count)))
        self._bytes = partial(
            state_bytes, self._manifest.state, step_tokens=self._manifest.step_tokens
        )
        self._oldest_first = False
        self.prefixes = Prefixes(engine.manifest, budget)

    def step(self, jobs: list[Job]) -> None:
        """Advance the jobs that have a slot or can get one. They are in order of arrival."""
        for job in jobs:
            if job.slot is None and not job.paused and not job.over and self._finds_slot(job, jobs):
                if self._waits_for_memory(job, jobs):
                    break  # or later, shorter prompts could keep the memory for ever
                self._seat(job)
        parts = self._plan([j for j in jobs if j.slot is not None and not (j.paused or j.over)])
        if parts:
            self._run(parts)

    def reset(self, jobs: list[Job]) -> None:
        """Recover from an exception at any point. Every job is fed again from its ids."""
        for job in jobs:
            if job.slot is not None:
                job.drafter = None  # it may be half changed
            job.slot, job.fed, job.written = None, 0, 0
            if job.choosing and not job.error:
                job.error = RunFailed(
                    "Another reply's reader was interrupted while it chose a token for this one. "
                    "Ask again."
                )
        for slot in range(self._count):
            self._slots.release(slot)
        self._free = list(reversed(range(self._count)))

    def unseat(self, job: Job, *, keep: bool) -> None:
        if (slot := job.slot) is None:
            return
        if keep:
            self._keep(job)
        job.slot, job.fed, job.written = None, 0, 0
        self._free.append(slot)
        self._slots.release(slot)

    def _finds_slot(self, job: Job, jobs: list[Job]) -> bool:
        if not self._free and job.waiting and (idle := _idle(jobs)):
            self.unseat(idle[0], keep=True)
        return bool(self._free)

    def _waits_for_memory(self, job: Job, jobs: list[Job]) -> bool:
        """Whether it does not fit now, but will once the others have ended."""
        seated = [other for other in jobs if other.slot is not None and not other.over]
        if not seated:
            return False
        needed, free = self._bytes(len(job.ids)), host.available_memory()
        # Free memory does not yet show the pages that other prompts are about to touch.
        owed = sum(self._bytes(len(other.ids)) - self._bytes(other.fed) for other in seated)
        held = self.prefixes.nbytes + sum(self._bytes(other.fed) for other in seated)
        if not free - owed < needed <= free + held:
            return False
        self.prefixes.clear()
        for other in _idle(jobs):
            self.unseat(other, keep=False)
        return True

    def _seat(self, job: Job) -> None:
        job.slot, length = self._free.pop(), len(job.ids)
        try:
            # The last token is always fed, since its logits are not kept.
            match = self.prefixes.find(job.ids[:-1])
            self._make_room(job, length)
            if match.prefix:
                self._slots.restore(job.slot, match.prefix.snapshot.cut(match.length))
                job.fed, job.written = match.length, match.prefix.written
        except Exception as error:  # a device's allocator raises its runtime's own
            job.error = error
            return
        if length == job.selector.prompt_tokens:
            job.reused = job.fed
        places = {match.shared, length - _TEMPLATE_TOKENS} if self.prefixes.budget else set()
        end = length + job.selector.left + _LONGEST_DRAFT
        job.keep_at = sorted(
            at for at in places if at > job.fed and not rewinds(self._manifest, at, end)
        )

    def _make_room(self, job: Job, tokens: int) -> None:
        assert job.slot is not None
        try:
            self._slots.make_room(job.slot, job.fed, tokens)
        except EdgellmError:
            self.prefixes.clear()
            self._slots.make_room(job.slot, job.fed, tokens)

    def _keep(self, job: Job) -> None:
        assert job.slot is not None
        ids = job.ids[: job.fed]
        if self.prefixes.make_room(ids, job.written):
            with suppress(Exception):  # memory is short, here or on the device
                self.prefixes.add(ids, self._slots.snapshot(job.slot, job.fed), job.written)

    def _plan(self, jobs: list[Job]) -> list[_Part]:
        """Replies that are being written go first, and prompts get what is left of the step."""
        room = self._manifest.step_tokens
        parts: list[_Part] = []
        # A guessed token costs as much as a sure one, and a fuller step has less to spare.
        least_chance = len(jobs) / (len(jobs) + (0.6 if self._slots.recurrent else 1.5))
        decoding: list[Job] = []
        prompts: list[Job] = []
        for job in jobs:
            # A recurrent model takes a few tokens again after a wrong draft.
            is_decoding = job.fed >= job.selector.prompt_tokens and job.unfed <= _LONGEST_DRAFT + 1
            (decoding if is_decoding else prompts).append(job)
        reserved = len(decoding) + (min(_SHARED_PREFILL, room // 2) if prompts else 0)
        for job in decoding:
            reserved -= 1  # what drafts must leave for the jobs after this one
            room -= self._add_part(parts, job, max(1, room - reserved), least_chance)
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
                    room -= self._add_part(parts, job, room, least_chance)
        return parts

    def _add_part(self, parts: list[_Part], job: Job, room: int, least_chance: float) -> int:
        """Returns the tokens that it takes of the step."""
        try:
            parts.append(self._part(job, room, least_chance))
        except Exception as error:
            job.error = error
            return 0
        return len(parts[-1].feed.ids)

    def _part(self, job: Job, room: int, least_chance: float) -> _Part:
        assert job.slot is not None
        length, draft = len(job.ids), []
        if job.drafter and job.unfed == 1:
            most = min(_LONGEST_DRAFT, room - 1, job.selector.left - 1)
            draft = job.drafter.propose(job.ids, most, least_chance)
            draft = draft if len(draft) >= self._shortest_draft else []
        if self._manifest.whole_feeds:  # the prompt at once, and then each token alone
            length = max(job.selector.prompt_tokens, job.fed + 1)
            room = length - job.fed
        self._make_room(job, length + len(draft))
        ids = job.ids[job.fed : min([job.fed + room, *job.keep_at])] + draft
        wanted = 1 + len(draft) if job.fed + len(ids) >= length else 0
        feed = Chunk(job.slot, job.fed, ids, length + len(draft), wanted)
        return _Part(job, feed, draft, self._slots.mark(job.slot, job.fed) if draft else None)

    def _run(self, parts: list[_Part]) -> None:
        try:
            logits = self._slots.run([part.feed for part in parts])
        except EdgellmError as error:
            self._isolate(parts, error)
            return
        for part in parts:
            rows, logits = logits[: part.feed.wanted], logits[part.feed.wanted :]
            try:
                self._take(part, rows)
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
            job.fed, job.keep_at = 0, []
            try:
                self._make_room(job, len(job.ids))
                first = job.selector.prompt_tokens if self._manifest.whole_feeds else len(job.ids)
                logits = self._slots.feed(job.slot, 0, job.ids[:first])
                for at in range(first, len(job.ids)):
                    logits = self._slots.feed(job.slot, at, job.ids[at : at + 1])
                job.fed = job.written = len(job.ids)
                job.choose(logits)
            except Exception as fault:
                job.error = fault

    def _take(self, part: _Part, logits: Logits) -> None:
        job, feed = part.job, part.feed
        job.written = max(job.written, feed.start + len(feed.ids))
        job.fed += len(feed.ids) - len(part.draft)
        if job.keep_at and job.keep_at[0] == job.fed:
            del job.keep_at[0]
            self._keep(job)
        if job.unfed:
            return
        for row, guess in zip(logits, [*part.draft, None], strict=True):
            job.choose(row)
            if job.ids[-1] != guess or job.selector.done:
                break
            job.fed += 1
        if part.mark and job.fed < feed.start + len(feed.ids):
            self._slots.restore(feed.slot, part.mark)
            job.fed = feed.start


def _idle(jobs: list[Job]) -> list[Job]:
    """Those that hold a slot, though nobody is reading them."""
    return [job for job in jobs if job.slot is not None and job.paused]
