"""Calling the worker, and replacing it when a constraint has ended it."""

import os
import pickle
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from threading import Lock
from typing import Any

from edgellm.errors import EdgellmError, RunFailed, TooCostly, summary
from edgellm.runtime.sampling.matching import worker
from edgellm.runtime.sampling.matching.worker import Mask, Source

_COMPILE_SECONDS, _TOKEN_SECONDS = 5, 1  # of processor time, so a busy machine refuses no more
_TOO_DEEP = f"its rules nest too deeply for the limit of {worker.STACK_BYTES >> 20} MiB of stack"
_TOO_LARGE = f"it needs more than the limit of {worker.MEMORY_BYTES >> 20} MiB of memory"
_TOO_SLOW = (
    f"it takes more than the limit of {_COMPILE_SECONDS} seconds to compile, or "
    f"{_TOKEN_SECONDS} for a token"
)
_CAUSES = {-signal.SIGSEGV: _TOO_DEEP, -signal.SIGBUS: _TOO_DEEP, -signal.SIGPROF: _TOO_SLOW}


def unusable_tokenizer(error: Exception) -> EdgellmError:
    return EdgellmError(
        "Constraints and the server's logprobs need a tokenizer that works on bytes, and this "
        f"model's does not: {summary(error)}"
    )


class _Ended(Exception):
    pass


class _Process:
    def __init__(self) -> None:
        self._child = child = subprocess.Popen(
            [sys.executable, worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # Ctrl-C is for the caller
        )
        self.parent = os.getpid()
        self.stop = weakref.finalize(self, _stop, child, self.parent)

    def call(self, *request: object) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            self._child.stdin.write(pickle.dumps(request))
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _Ended(self._child.wait()) from None


def _stop(child: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:  # a fork leaves its parent's worker alone
        with suppress(OSError), child:
            child.kill()


class Matchers:
    """The worker's matchers are only a cache: any can be rebuilt from its source and tokens."""

    def __init__(self, tokenizer: str, stop_ids: list[int]) -> None:
        self._settings = tokenizer, stop_ids
        self._idle: _Process | None = None
        self._calling, self._compiling = Lock(), Lock()
        self.dropped: list[int] = []  # keys, which a finalizer may add
        self.eos_tokens: list[int] = []

    def start(self, key: int, source: Source) -> Mask | str:
        """The first mask, or why there is none."""
        with self._compiling:  # so that a step waits for one compilation at most
            return self.advance(key, source, [])

    def advance(self, key: int, source: Source, tokens: list[int]) -> Mask | str:
        """The mask after `tokens`, of which only the last is new."""
        with self._calling:
            while True:
                # An interrupted call leaves half a message, so its process is not put back.
                process, self._idle = self._idle, None
                used = process is not None and process.parent == os.getpid()
                process = process if process and used else self._started()
                dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
                try:
                    mask = tokens and process.call(key, None, tokens[-1:], dropped, _TOKEN_SECONDS)
                    mask = mask or process.call(key, source, tokens, dropped, _COMPILE_SECONDS)
                except _Ended as ended:
                    process.stop()
                    cause = _CAUSES.get(ended.args[0])
                    if cause or not used:  # otherwise, others may have taken the memory
                        raise TooCostly(
                            f"The {source[0]} cannot be used: {cause or _TOO_LARGE}. Simplify it."
                        ) from None
                else:
                    self._idle = process
                    return mask

    def _started(self) -> _Process:
        try:
            process = _Process()
            reply = process.call(*self._settings)
        except (OSError, _Ended) as error:
            raise RunFailed(
                f"Constraints need a second Python process, and {sys.executable} failed to run "
                f"llguidance ({summary(error)}). Free some memory, or reinstall llguidance."
            ) from error
        if isinstance(reply, str):
            raise unusable_tokenizer(ValueError(reply))
        self.eos_tokens = reply
        return process
