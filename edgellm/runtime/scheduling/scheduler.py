"""Sharing a model among the threads that read its replies.

It has no thread of its own. A reader that needs a token runs a step for everyone, or sleeps while
another does.
"""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty

from edgellm.runtime.cache.state import Source
from edgellm.runtime.engine import Engine
from edgellm.runtime.sampling.selector import Token
from edgellm.runtime.scheduling.batcher import Batcher
from edgellm.runtime.scheduling.job import Job

_POLL_SECONDS = 0.2  # how soon a reader in the queue can give up
# Each thread that wakes takes a core from the step, so replies that share one are read in bursts.
_BURST_SECONDS = 0.06


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    cached_bytes: int


class Scheduler:
    def __init__(
        self, engine: Engine, slots: int, cache_bytes: int, source: Source | None = None
    ) -> None:
        self._batcher = Batcher(engine, slots, cache_bytes, source)
        self._jobs: list[Job] = []
        # A lock that names its holder, who can still release it if Ctrl-C lands just after taking
        # it. It is never waited for, so a finalizer cannot deadlock on it.
        self._turn: dict[str, Job] = {}
        self._interrupted = False  # the last turn may have left the batcher half changed

    @property
    def load(self) -> Load:
        admitted = [job.slot is not None for job in list(self._jobs)]
        return Load(sum(admitted), len(admitted) - sum(admitted), self._batcher.prefixes.nbytes)

    def tokens(self, job: Job, on_step: Callable[[int], object]) -> Generator[Token, None, None]:
        """`on_step` is told, often, how many more of the prompt's tokens are in. It may raise."""
        told = 0
        prompt_tokens = job.selector.prompt_tokens
        try:
            try:
                self._jobs.append(job)
                while True:
                    job.waiting = True
                    started = len(job.ids) > prompt_tokens
                    fed = prompt_tokens if started else max(told, job.fed)
                    on_step(fed - told)
                    told = fed
                    if self._is_due(job):
                        job.waiting = False
                        job.read_at = time.monotonic()
                        self._wake()
                        while job.unread:
                            yield job.unread.popleft()
                            on_step(0)
                    elif job.error and not job.unread:
                        raise job.error
                    elif job not in self._jobs:
                        if not job.unread and not job.error:  # another thread may have ended it
                            return
                    elif not self._take_turn(job, step=True):
                        with suppress(Empty):
                            job.wakeup.get(timeout=_POLL_SECONDS)
            finally:
                self._leave(job)
        except BaseException:  # which may have landed while it was leaving
            self._leave(job)
            raise

    def _leave(self, job: Job) -> None:
        job.closed = True
        job.waiting = False
        try:
            self._take_turn(job, step=False)
        finally:
            if self._turn.get("holder") is job:
                del self._turn["holder"]
            self._wake()

    def _take_turn(self, runner: Job, *, step: bool) -> bool:
        """Drop what has finished, and perhaps run a step, unless another has the turn.

        After an exception, `runner` keeps the turn until it leaves.
        """
        if self._turn.setdefault("holder", runner) is not runner:
            return False
        if self._interrupted:
            self._batcher.reset(list(self._jobs))
        self._interrupted = True
        self._drop_finished()
        if step:
            self._batcher.step(list(self._jobs))
            self._drop_finished()
        self._interrupted = False
        del self._turn["holder"]
        if self._jobs != [runner]:
            self._wake(runner if step else None)
            if any(job.closed for job in list(self._jobs)):  # its reader found the turn taken
                self._take_turn(runner, step=False)
        return True

    def _drop_finished(self) -> None:
        for job in [job for job in list(self._jobs) if job.over]:
            self._batcher.evict(job, save=job.error is None)
            self._jobs.remove(job)
            job.wakeup.put(None)

    def _is_due(self, job: Job) -> bool:
        rested = time.monotonic() - job.read_at > _BURST_SECONDS
        return bool(job.unread) and (len(self._jobs) < 2 or rested or job.over or job.paused)

    def _wake(self, runner: Job | None = None) -> None:
        """Those with tokens to read, and one to run the next step if `runner` will not."""
        for job in [job for job in list(self._jobs) if job.waiting and job is not runner]:
            due = self._is_due(job)
            if (due or not runner) and job.wakeup.empty():
                job.wakeup.put(None)
            runner = runner or (None if due else job)
