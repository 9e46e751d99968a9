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

from edgellm import system
from edgellm.errors import EdgellmError, RunFailed, TooCostly, summary
from edgellm.runtime.sampling.matching import worker
from edgellm.runtime.sampling.matching.worker import Mask, Source

_MEMORY_BYTES = 256 << 20
_COMPILE_SECONDS = 5  # of processor time, so that a busy machine refuses no more than an idle one
_TOKEN_SECONDS = 1
_TOO_DEEP = f"its rules nest too deeply for the limit of {worker.STACK_BYTES >> 20} MiB of stack"
_TOO_LARGE = f"it needs more than the limit of {_MEMORY_BYTES >> 20} MiB of memory"
_TOO_SLOW = (
    f"it takes more than the limit of {_COMPILE_SECONDS} seconds to compile, or "
    f"{_TOKEN_SECONDS} for a token"
)
_SIGNALS = {"SIGSEGV": _TOO_DEEP, "SIGBUS": _TOO_DEEP, "SIGPROF": _TOO_SLOW}
# By exit status. Not every system has these signals.
_CAUSES = {-number: _SIGNALS[number.name] for number in signal.Signals if number.name in _SIGNALS}


def unusable_tokenizer(error: Exception | str) -> EdgellmError:
    return EdgellmError(
        "Constraints and the server's logprobs need a tokenizer that works on bytes, and this "
        f"model's does not: {summary(error)}"
    )


class _Ended(Exception):
    pass


class _Process:
    def __init__(self) -> None:
        self.child = subprocess.Popen(
            [sys.executable, worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # Ctrl-C is for the caller
        )
        self.parent = os.getpid()
        self.stop = weakref.finalize(self, _stop, self.child, self.parent)

    def call(self, *request: object) -> Any:
        assert self.child.stdin and self.child.stdout
        try:
            self.child.stdin.write(pickle.dumps(request))
            self.child.stdin.flush()
            return pickle.load(self.child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _Ended(self.child.wait()) from None


def _stop(child: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:  # a fork leaves its parent's worker alone
        with suppress(OSError), child:
            child.kill()


class Matchers:
    """The worker's matchers are only a cache: any can be rebuilt from its source and tokens."""

    def __init__(self, tokenizer: str, stop_ids: list[int]) -> None:
        self._settings = tokenizer, stop_ids
        self._idle: _Process | None = None
        self._calling = Lock()
        self._compiling = Lock()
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
                reused = process is not None and process.parent == os.getpid()
                process = process if process and reused else self._started()
                dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
                try:
                    mask = tokens and process.call(key, None, tokens[-1:], dropped, _TOKEN_SECONDS)
                    mask = mask or process.call(key, source, tokens, dropped, _COMPILE_SECONDS)
                except _Ended as ended:
                    process.stop()
                    cause = _CAUSES.get(ended.args[0])
                    if cause or not reused:  # otherwise, others may have taken the memory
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
            raise unusable_tokenizer(reply)
        system.limit_process(process.child.pid, _MEMORY_BYTES)
        self.eos_tokens = reply
        return process
