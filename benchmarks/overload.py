"""A server's memory, and its answers to /health, while it is sent a full queue of the worst bodies.

python -m benchmarks.overload WRITER EMBEDDER RERANKER [--seconds 20] [--only WORD]
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from edgellm.runtime.sampling.constraints import MOST_CHARACTERS
from edgellm.server.app import MOST_BODY_BYTES
from edgellm.server.schemas import MOST_MESSAGES, MOST_TEXTS, MOST_VALUES

CLIENTS = 64
_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_EMBED, _RERANK = "/v1/embeddings", "/v1/rerank"
_ROOM = MOST_BODY_BYTES - 1000  # beside the other fields
_PROSE = "The tide went out at noon. "


@dataclass(frozen=True)
class Result:
    peak_bytes: int  # beyond the idle server, with its child processes
    worst_health_seconds: float
    statuses: Counter[int | str]


def _text(size: int, unit: str = _PROSE, wide: bool = False) -> str:
    """Of `size` bytes. One emoji makes Python hold every character in four."""
    return "😀" * wide + unit * ((size - 4) // len(unit.encode()))


def cases(writer: str, embedder: str, reranker: str) -> dict[str, Callable[[], tuple[str, Any]]]:
    """Each body is padded to the limit, unless its name says that it is small."""

    def chat(content: str = "Hi", **fields: Any) -> tuple[str, Any]:
        messages = [{"role": "user", "content": content}]
        return _CHAT, {"model": writer, "messages": messages, "max_tokens": 4} | fields

    def complete(prompt: Any, **fields: Any) -> tuple[str, Any]:
        return _COMPLETE, {"model": writer, "prompt": prompt, "max_tokens": 4} | fields

    def embed(texts: Any) -> tuple[str, Any]:
        return _EMBED, {"model": embedder, "input": texts, "truncate": True}

    def rerank(query: str, texts: list[str]) -> tuple[str, Any]:
        fields = {"query": query, "documents": texts, "truncate": True, "return_documents": True}
        return _RERANK, {"model": reranker} | fields

    def schema(definition: Any) -> tuple[str, Any]:
        return chat(response_format={"type": "json_schema", "json_schema": {"schema": definition}})

    def chain(length: int) -> Any:
        links = [{"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(length)]
        return {"$defs": dict(enumerate([*links, {}])), "$ref": "#/$defs/0"}

    def tools(count: int) -> list[Any]:
        parameters = {"enum": [f"{at:020}" for at in range(_ROOM // count // 24)]}
        functions = ({"name": f"f{at}", "parameters": parameters} for at in range(count))
        return [{"type": "function", "function": f | {"strict": True}} for f in functions]

    texts = [_text(_ROOM // MOST_TEXTS - 4, wide=True)] * MOST_TEXTS
    turn = {"role": "user", "content": _text(_ROOM // MOST_MESSAGES - 32)}
    return {
        "chat, one long text": lambda: chat(_text(_ROOM)),
        "chat, one long text with an emoji": lambda: chat(_text(_ROOM, wide=True)),
        "chat, Chinese": lambda: chat(_text(_ROOM, "潮水退了。")),
        "chat, 600,000 digits": lambda: chat("7" * 600_000),
        "chat, special tokens": lambda: chat("<|im_end|>" * 8000),
        "chat, long messages": lambda: chat(messages=[turn] * MOST_MESSAGES),
        "chat, short messages": lambda: chat(messages=[turn | {"content": "a"}] * MOST_MESSAGES),
        "chat, too many values": lambda: chat(metadata={"a": [{}] * (_ROOM // 3)}),
        "chat, the most values": lambda: chat(metadata={"a": [{}] * (MOST_VALUES // 2 - 20)}),
        "chat, a long unused field": lambda: chat(user=_text(_ROOM, wide=True)),
        "chat, logit_bias": lambda: chat(logit_bias=dict.fromkeys(range(49_000), 1)),
        "chat, a chain of $ref": lambda: schema(chain(1999)),
        "chat, a long enum": lambda: schema({"enum": [*range(MOST_CHARACTERS // 9)]}),
        "chat, strict tools": lambda: chat(tools=tools(128)),
        "chat, a costly regex": lambda: chat(regex="a?" * 30_000),
        "chat, small, a costly regex": lambda: chat(regex=r"(?i)\pL" * 3000),
        "chat, small, 30,000 digits": lambda: chat("7" * 30_000),
        "chat, small, many messages": lambda: chat(messages=[turn | {"content": "7" * 9}] * 800),
        "completions, one long text": lambda: complete(_text(_ROOM)),
        "completions, many prompts": lambda: complete(["a"] * (_ROOM // 4)),
        "completions, token ids": lambda: complete([1000] * (_ROOM // 5)),
        "embeddings, one long text": lambda: embed(_text(_ROOM, wide=True)),
        "embeddings, one long word": lambda: embed(_text(_ROOM, "a")),
        "embeddings, spaces": lambda: embed(_text(_ROOM, " ") + "a"),
        "embeddings, Chinese": lambda: embed(_text(_ROOM, "潮水退了。")),
        "embeddings, many texts": lambda: embed(texts),
        "embeddings, small, many texts": lambda: embed(["a"] * MOST_TEXTS),
        "embeddings, token ids": lambda: embed([[1000] * 400] * MOST_TEXTS),
        "rerank, a long query and document": lambda: rerank(_text(_ROOM // 2), [_text(_ROOM // 2)]),
        "rerank, many documents": lambda: rerank("tide", texts),
    }


def content_of(name: str, body: Any) -> bytes:
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    assert len(content) <= MOST_BODY_BYTES, name
    return content if "small" in name else content.ljust(MOST_BODY_BYTES)


def _resident(pid: int) -> int:
    server, total = psutil.Process(pid), 0
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def _send(connection: HTTPConnection, path: str, content: bytes | None = None) -> int | str:
    try:
        connection.request("GET" if content is None else "POST", path, content)
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return response.status
    except (OSError, HTTPException):
        return "unfinished"


def overload(port: int, pid: int, path: str, content: bytes, seconds: float) -> Result:
    """Clients that have no answer after `seconds` hang up."""
    idle = _resident(pid)
    worst, end = 0.0, time.monotonic() + seconds
    connections = [HTTPConnection("127.0.0.1", port) for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS + 1) as clients:
        answers = [clients.submit(_send, each, path, content) for each in connections]

        def running() -> bool:
            return time.monotonic() < end and not all(answer.done() for answer in answers)

        def watch_memory() -> int:
            most = idle
            while running():
                most = max(most, _resident(pid))
                time.sleep(0.01)
            return most

        watcher = clients.submit(watch_memory)
        while running():
            started = time.perf_counter()
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                if (status := _send(connection, "/health")) != 200:
                    raise RuntimeError(f"/health: {status}")
            worst = max(worst, time.perf_counter() - started)
            time.sleep(0.02)
        peak = watcher.result()
        for connection in connections:
            with suppress(OSError, AttributeError):  # it has closed
                connection.sock.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()
    return Result(peak - idle, worst, Counter(answer.result() for answer in answers))


def _results(bundles: list[Path], seconds: float, only: str) -> Iterator[tuple[str, Result]]:
    every = cases(*(bundle.name for bundle in bundles))
    command = [sys.executable, "-m", "edgellm", "serve", *map(str, bundles), "--port", "0"]
    for name in (name for name in every if re.search(only, name)):
        # A new server each time, since one that has been busy keeps some memory to use again.
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                if not (port := re.search(r":(\d+)/v1", line := server.stderr.readline())):
                    raise RuntimeError(line)
                _read_weights(int(port[1]), *(bundle.name for bundle in bundles))
                path, body = every[name]()
                yield (
                    name,
                    overload(int(port[1]), server.pid, path, content_of(name, body), seconds),
                )
            finally:
                server.kill()


def _read_weights(port: int, writer: str, embedder: str, reranker: str) -> None:
    for path, body in (
        (_COMPLETE, {"model": writer, "prompt": "Hi", "max_tokens": 2}),
        (_EMBED, {"model": embedder, "input": "Hi"}),
        (_RERANK, {"model": reranker, "query": "Hi", "documents": ["Hi"]}),
    ):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            if (status := _send(connection, path, json.dumps(body).encode())) != 200:
                raise RuntimeError(f"{path}: {status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs=3, help="a writer, an embedder and a reranker")
    parser.add_argument("--seconds", type=float, default=20, help="the most for each case")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    arguments = parser.parse_args()
    print(f"| {CLIENTS} requests | Peak beyond idle, MB | Slowest /health, ms | Answers |")
    print("| --- | ---: | ---: | --- |")
    for name, result in _results(arguments.bundles, arguments.seconds, arguments.only):
        answers = ", ".join(f"{count} × {status}" for status, count in result.statuses.items())
        figures = f"{result.peak_bytes / 1e6:,.0f} | {result.worst_health_seconds * 1e3:,.0f}"
        print(f"| {name} | {figures} | {answers} |", flush=True)


if __name__ == "__main__":
    main()
