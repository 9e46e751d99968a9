"""One reply's place in the scheduler."""

import math
from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue

from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.selector import Token, TokenSelector
from edgellm.runtime.scheduling.drafts import Drafter

_LOOKAHEAD = 32  # a reply that nobody reads gets no further ahead


@dataclass(eq=False)
class Job:
    selector: TokenSelector
    drafter: Drafter | None
    slot: int | None = None
    fed: int = 0  # the ids that the slot holds
    written: int = 0  # the furthest that the slot has been fed, rejected draft tokens included
    snapshot_at: list[int] = field(default_factory=list)  # lengths worth a snapshot, in order
    reused: int = 0  # of the prompt's tokens
    sampling: bool = False  # true if an interruption may have left the selector half changed

    unread: deque[Token] = field(default_factory=deque)
    error: Exception | None = None
    waiting: bool = False  # its reader needs a token
    read_at: float = -math.inf
    closed: bool = False
    wakeup: SimpleQueue[None] = field(default_factory=SimpleQueue)  # safe to use in a finalizer

    def leave_slot(self) -> None:
        self.slot = None
        self.fed = self.written = 0

    def sample(self, logits: Logits) -> None:
        self.sampling = True
        self.unread.append(self.selector.choose(logits))
        self.sampling = False

    @property
    def ids(self) -> list[int]:
        return self.selector.ids

    @property
    def unfed(self) -> int:
        return len(self.ids) - self.fed

    @property
    def over(self) -> bool:
        return self.closed or self.selector.done or self.error is not None

    @property
    def paused(self) -> bool:
        return len(self.unread) >= _LOOKAHEAD
