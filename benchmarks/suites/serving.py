"""Batching, prefix reuse and speculation, as a client of `edgellm serve` sees them."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import edgellm
from benchmarks.peers.contenders import Models
from edgellm.analysis.drift.passages import default_text

_NEW_TOKENS, _LONG_TURN = 128, 2000
_PROSE = [
    "Write a story about a lighthouse keeper.",
    "Explain how bread rises.",
    "Describe a walk through a city at night.",
    "Why do the seasons change?",
]
_EDIT = (
    "Replace the name Tom with Anna in this text, and change nothing else. Reply with the whole "
    "text.\n\nTom opened the workshop at seven, as on every day since the flood. The floor had "
    "dried, but the smell of the river stayed in the timber. Tom laid out the chisels in order of "
    "size, lit the stove, and read the list of repairs that the neighbours had pinned to the door. "
    "There were four chairs, a cradle and the rudder of a small boat. By noon Tom had finished two "
    "of the chairs, and the baker came by with a loaf and some news about the bridge. It would "
    "open again in May, she said, if the money for the stone arrived in time."
)


@contextmanager
def _server(bundle: Path, *options: object) -> Iterator[int]:
    command = [sys.executable, "-m", "edgellm", "serve", bundle, "--port", 0, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = process.stderr.readline()
            if not (port := re.search(r":(\d+)/v1", line)):
                raise RuntimeError(line)
            yield int(port[1])
        finally:
            process.terminate()


def _ask(port: int, model: str, *turns: str, **options: Any) -> tuple[str, float, float]:
    """The streamed reply, the seconds to its first token, and its tokens/s after that."""
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": _NEW_TOKENS}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | options
    connection, started = HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    events = [(time.perf_counter(), line) for line in connection.getresponse() if b"{" in line]
    *chunks, last = (json.loads(line.removeprefix(b"data: ")) for _, line in events)
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    rate = (last["usage"]["completion_tokens"] - 1) / (events[-1][0] - events[0][0])
    return text, events[0][0] - started, rate


def _rate_together(port: int, model: str, prompts: list[str]) -> float:
    ask = partial(_ask, port, model, min_tokens=_NEW_TOKENS, speculate=False)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(ask, prompts))
    return len(prompts) * _NEW_TOKENS / (time.perf_counter() - started)


def _row(label: str, values: list[float], others: list[float], digits: int = 1) -> None:
    ratio = median(a / b for a, b in zip(values, others, strict=True))
    print(
        f"| {label} | {median(values):,.{digits}f} | {median(others):,.{digits}f} | {ratio:.2f} |"
    )


def compare_serving(models: Models, smaller: Models, threads: int, rounds: int) -> None:
    bundle = models.edgellm("int4", "gptq").path
    model, name = edgellm.load(bundle), bundle.name
    text, chats = model.text, model.chats
    del model
    prompts = [chats.encode([{"role": "user", "content": prose}]) for prose in _PROSE]
    long_turn = text.decode(text.encode(default_text())[:_LONG_TURN])
    peers = [*models.llama_cpp("Q4_0", our_bits=False), *models.llama_cpp("IQ4_NL", our_bits=False)]
    found: dict[str, list[float]] = {}

    def record(key: str, value: float) -> None:
        found.setdefault(key, []).append(value)

    print(f"\n## Serving {models.name}\n\n| Measure | Figure | Beside | Ratio |")
    print("| --- | ---: | ---: | ---: |", flush=True)
    with _server(bundle, "--threads", threads, "--cache-mb", 0) as port:
        _rate_together(port, name, _PROSE[:1])
        for number in range(rounds):
            record("one", _rate_together(port, name, _PROSE[:1]))
            record("four", _rate_together(port, name, _PROSE))
            for peer in peers:
                job = {"prompts": prompts, "new_tokens": _NEW_TOKENS, "context": 1024}
                record(peer.label, peer.run(threads=threads, **job)["together"])
            for index, prompt in enumerate([_EDIT, *_PROSE]):
                for on in (True, False)[:: 1 if (number + index) % 2 else -1]:
                    record(
                        f"{'prose' if index else 'edit'} {on}",
                        _ask(port, name, prompt, speculate=on)[2],
                    )
    with _server(bundle, "--threads", threads) as port:
        _rate_together(port, name, _PROSE[:1])
        for number in range(rounds):
            # New prompts, so that only the template's system message is reused.
            for key, count in (("one by default", 1), ("four by default", 4)):
                fresh = [f"{number}{count}. {prose}" for prose in _PROSE[:count]]
                record(key, _rate_together(port, name, fresh))
            first = f"{number}. {long_turn}"
            reply, cold, _ = _ask(port, name, first, max_tokens=16)
            record("cold", cold * 1000)
            record("next", _ask(port, name, first, reply, "Say more.", max_tokens=16)[1] * 1000)
    draft = smaller.edgellm("int4", "rtn").path
    with _server(bundle, "--threads", threads, "--draft", draft) as port:
        for prompt in _PROSE:
            for on in (True, False):
                record(f"draft {on}", _ask(port, name, prompt, speculate=on)[2])

    _row("Four clients beside one, tokens/s", found["four by default"], found["one by default"])
    _row("The same without prefix reuse, tokens/s", found["four"], found["one"])
    for peer in peers:
        _row(f"Four clients beside {peer.label}, tokens/s", found["four"], found[peer.label])
    _row("First token cold, beside the next turn's, ms", found["cold"], found["next"], 0)
    _row("Editing with speculation beside without, tokens/s", *_pair(found, "edit"))
    _row("Free prose with speculation beside without, tokens/s", *_pair(found, "prose"))
    _row(f"Free prose with {smaller.name} as draft, tokens/s", *_pair(found, "draft"))


def _pair(found: dict[str, list[float]], key: str) -> tuple[list[float], list[float]]:
    return found[f"{key} True"], found[f"{key} False"]
