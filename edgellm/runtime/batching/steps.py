"""Packing many replies into each step of the graph. Only one thread is in here at a time."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from edgellm.bundle.manifest import state_bytes
from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.runtime.batching.job import Job
from edgellm.runtime.batching.prefixes import Prefixes, rewinds
from edgellm.runtime.engine import Engine, Logits
from edgellm.runtime.slots import Feed, Slots
from edgellm.runtime.state import Snapshot, Source

_LONGEST_DRAFT = 11
# A step with guesses is no CUDA graph, and takes as long as two to four that are.
_SHORTEST_CUDA_DRAFT = 4
_SHARED_PREFILL = 48  # the prompt tokens in a step that other replies wait for
# The next turn may render the end of this prompt in another way.
_TEMPLATE_TOKENS = 16


@dataclass(frozen=True)
class _Part:
    job: Job
    feed: Feed
    draft: list[int]
    mark: Snapshot | None = None  # to go back to, if the draft is wrong


class Stepper:
    def __init__(self, engine: Engine, count: int, budget: int, source: Source | None) -> None:
        self._manifest = engine.manifest
        # The function bodies would copy every slot's state in each step.
        self._slots = Slots(engine, count, source, apart=not engine.native)
        self._shortest_draft = _SHORTEST_CUDA_DRAFT if engine.provider == "cuda" else 1
        self._free = list(reversed(range(count)))
        self.prefixes = Prefixes(engine.manifest, budget)

    def step(self, jobs: list[Job]) -> None:
        """Advance the jobs that have a slot or can get one. They are in order of arrival."""
        for job in jobs:
            if job.slot is None and not job.paused and not job.over:
                self._seat(job, jobs)
        parts = self._plan([j for j in jobs if j.slot is not None and not (j.paused or j.over)])
        try:
            if parts:
                self._run(parts)
        except BaseException:  # the state may be half changed, so each starts again
            for part in parts:
                self.unseat(part.job, keep=False)
            raise

    def unseat(self, job: Job, *, keep: bool) -> None:
        if (slot := job.slot) is None:
            return
        try:
            if keep:
                self._keep(job)
        finally:
            job.slot, job.fed, job.written = None, 0, 0
            self._free.append(slot)
            self._slots.release(slot)

    def _seat(self, job: Job, jobs: list[Job]) -> None:
        idle = next((other for other in jobs if other.slot is not None and other.paused), None)
        if not self._free and idle and job.waiting:
            self.unseat(idle, keep=True)
        if not self._free or not self._fits_beside(job, jobs):
            return
        job.slot, length = self._free.pop(), len(job.ids)
        try:
            # The last token is always fed, since its logits are not kept.
            match = self.prefixes.find(job.ids[:-1])
            self._make_room(job, length)
            if match.prefix:
                self._slots.restore(job.slot, match.prefix.snapshot.cut(match.length))
                job.fed, job.written = match.length, match.prefix.written
        except EdgellmError as error:
            job.error = error
            return
        except BaseException:
            self.unseat(job, keep=False)
            raise
        if length == job.chooser.prompt_tokens:
            job.reused = job.fed
        places = {match.shared, length - _TEMPLATE_TOKENS} if self.prefixes.budget else set()
        end = length + job.chooser.left + _LONGEST_DRAFT
        job.keep_at = sorted(
            at for at in places if at > job.fed and not rewinds(self._manifest, at, end)
        )

    def _fits_beside(self, job: Job, jobs: list[Job]) -> bool:
        """Free memory does not yet show the pages that other prompts are about to touch."""
        size = partial(state_bytes, self._manifest.state, step_tokens=self._manifest.step_tokens)
        reading = [other for other in jobs if other.slot is not None and other.unfed > 1]
        owed = sum(size(len(other.ids)) - size(other.fed) for other in reading if not other.paused)
        return not owed or owed + size(len(job.ids)) <= host.available_memory()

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
            with suppress(EdgellmError):  # memory is short
                self.prefixes.add(ids, self._slots.snapshot(job.slot, job.fed), job.written)

    def _plan(self, jobs: list[Job]) -> list[_Part]:
        room, parts = self._manifest.step_tokens, list[_Part]()
        # A guessed token costs as much as a sure one, and a fuller step has less to spare.
        least_chance = len(jobs) / (len(jobs) + (0.6 if self._slots.recurrent else 1.5))
        for job in sorted(jobs, key=lambda job: job.unfed):
            if job.unfed > 1 and any(p.job.fed >= p.job.chooser.prompt_tokens for p in parts):
                room = min(room, _SHARED_PREFILL)
            if room <= 0:
                break
            try:
                parts.append(self._part(job, room, least_chance))
            except Exception as error:
                job.error = error
            else:
                room -= len(parts[-1].feed.ids)
        return parts

    def _part(self, job: Job, room: int, least_chance: float) -> _Part:
        assert job.slot is not None
        length, draft = len(job.ids), []
        if job.drafter and job.unfed == 1:
            most = min(_LONGEST_DRAFT, room - 1, job.chooser.left - 1)
            draft = job.drafter.propose(job.ids, most, least_chance)
            draft = draft if len(draft) >= self._shortest_draft else []
        if self._manifest.whole_feeds:  # the prompt at once, and then each token alone
            length = max(job.chooser.prompt_tokens, job.fed + 1)
            room = length - job.fed
        self._make_room(job, length + len(draft))
        ids = job.ids[job.fed : min([job.fed + room, *job.keep_at])] + draft
        wanted = 1 + len(draft) if job.fed + len(ids) >= length else 0
        feed = Feed(job.slot, job.fed, ids, length + len(draft), wanted)
        return _Part(job, feed, draft, self._slots.mark(job.slot, job.fed) if draft else None)

    def _run(self, parts: list[_Part]) -> None:
        try:
            logits = self._slots.run([part.feed for part in parts])
        except EdgellmError as error:
            self._isolate(parts, error)
            return
        for part in parts:
            own, logits = logits[: part.feed.wanted], logits[part.feed.wanted :]
            try:
                self._take(part, own)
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
                first = job.chooser.prompt_tokens if self._manifest.whole_feeds else len(job.ids)
                logits = self._slots.feed(job.slot, 0, job.ids[:first])
                for at in range(first, len(job.ids)):
                    logits = self._slots.feed(job.slot, at, job.ids[at : at + 1])
                job.fed = job.written = len(job.ids)
                job.unread.append(job.chooser.choose(logits))
            except Exception as own:
                job.error = own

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
            job.unread.append(job.chooser.choose(row))
            if job.ids[-1] != guess or job.chooser.done:
                break
            job.fed += 1
        if part.mark and job.fed < feed.start + len(feed.ids):
            self._slots.restore(feed.slot, part.mark)
            job.fed = feed.start
