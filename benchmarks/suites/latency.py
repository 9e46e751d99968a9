"""The wait for `edgellm run`'s first token, and the CPU that an idle `chat` or `serve` takes."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from urllib.request import Request, urlopen

import psutil

_EDGELLM = Path(sys.executable).with_name("edgellm")
_PROMPT, _RUNS, _IDLE_SECONDS = "What is the capital of France?", 9, 10


def _start(*arguments: object) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    return subprocess.Popen([_EDGELLM, *map(str, arguments)], stdin=pipe, stdout=pipe, stderr=pipe)


def _first_token(bundle: Path, threads: int) -> float:
    started = time.perf_counter()
    with _start("run", bundle, _PROMPT, "--max-tokens", 2, "--threads", threads) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def _idle_seconds(process: "subprocess.Popen[bytes]") -> float:
    """Of CPU, once a reply is over."""
    time.sleep(1)
    before = sum(psutil.Process(process.pid).cpu_times()[:2])
    time.sleep(_IDLE_SECONDS)
    used = sum(psutil.Process(process.pid).cpu_times()[:2]) - before
    process.terminate()
    return used


def time_waits(bundle: Path, threads: int) -> None:
    waits = [_first_token(bundle, threads) for _ in range(_RUNS + 1)][1:]
    print(f"\nFirst token: {median(waits):.2f} s, from {min(waits):.2f} to {max(waits):.2f}.")
    with _start("chat", bundle, "--max-tokens", 4, "--threads", threads) as chat:
        assert chat.stdin and chat.stdout
        chat.stdin.write(f"{_PROMPT}\n".encode())
        chat.stdin.flush()
        chat.stdout.readline()
        used = {"chat": _idle_seconds(chat)}
    with _start("serve", bundle, "--port", 0, "--threads", threads) as server:
        assert server.stderr
        address = server.stderr.readline().split()[-1].decode()
        body = json.dumps({"model": bundle.name, "prompt": _PROMPT}).encode()
        urlopen(Request(f"{address}/completions", body)).close()
        used["serve"] = _idle_seconds(server)
    for command, seconds in used.items():
        print(f"Idle `{command}`: {seconds:.2f} s of CPU in {_IDLE_SECONDS} s.")
