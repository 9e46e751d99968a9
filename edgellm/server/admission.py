"""Which requests work now, and which wait. They wait in order of arrival, so none starves."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition

from edgellm.errors import EdgellmError

Cancelled = Callable[[], bool]

_POLL_SECONDS = 0.2  # how soon a request notices that its client has left


class FairSemaphore:
    """The standard library's lets a newcomer pass those that wait, and has no weights."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._free = capacity
        self._changed = Condition()
        self._queue = deque[object]()

    @contextmanager
    def held(self, cancelled: Cancelled, weight: int = 1) -> Iterator[None]:
        ticket, weight = object(), min(weight, self._capacity)
        with self._changed:
            self._queue.append(ticket)
            try:
                while not cancelled():
                    if self._queue[0] is ticket and weight <= self._free:
                        break
                    self._changed.wait(_POLL_SECONDS)
                else:
                    raise EdgellmError("The client has left.")
                self._free -= weight
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += weight
                self._changed.notify_all()
