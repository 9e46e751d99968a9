"""The server's memory and fairness under load, and its own failures."""

import asyncio
import json
import threading
import time
from types import SimpleNamespace

import pytest

import edgellm
from benchmarks import overload
from edgellm import EdgellmError
from edgellm.devices import host
from edgellm.runtime.backends.iree.backend import IreeBackend
from edgellm.server import encoding, schemas, work
from edgellm.server.admission import FairSemaphore
from edgellm.server.errors import Refusal
from edgellm.server.exchange import Exchange
from tests.server.support import CHAT, HELLO, serving


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle(), bundle("bert"), bundle("bert-reranker")) as running:
        yield running


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ("chat, a long unused field", 200),
        ("chat, too many values", 413),
        ("embeddings, one long text", 200),
    ],
)
def test_64_requests_at_the_body_limit_take_under_600_mb(case, status, server, bundle):
    names = (bundle().name, bundle("bert").name, bundle("bert-reranker").name)
    path, body = overload.cases(*names)[case]()
    content = overload.content_of(case, body)
    result = overload.overload(server.port, server.process.pid, path, content, seconds=300)
    assert result.statuses == {status: 64}
    assert result.peak_bytes < 600e6


@pytest.mark.parametrize(
    ("value", "refusal"),
    [
        ([0] * (schemas.MOST_VALUES - 1), None),
        ([0] * schemas.MOST_VALUES, "262,144 JSON values"),
        (['\\"', "\\", '[{,"' * schemas.MOST_VALUES], None),
        (json.loads("[" * 127 + "]" * 127), None),
        (["\\", json.loads("[" * 127 + "]" * 127)], "128 levels"),
    ],
    ids=["many", "too many", "marks in strings", "deep", "too deep"],
)
def test_a_body_is_measured_before_it_is_parsed(value, refusal):
    content = json.dumps({"a": value}).encode()
    if refusal:
        with pytest.raises(EdgellmError, match=refusal):
            schemas.parsed_size(content)
    else:
        assert schemas.parsed_size(content) > len(content)


def test_no_newcomer_passes_a_request_that_waits():
    semaphore, order, threads, left = FairSemaphore(4), [], [], []

    def request(name, weight):
        try:
            with semaphore.held(lambda: name in left, weight):
                order.append(name)
        except EdgellmError:
            order.append(f"{name} left")

    with semaphore.held(bool, 2):
        for number, arguments in enumerate([("gone", 3), ("heavy", 99), ("light", 1)], 1):
            threads.append(threading.Thread(target=request, args=arguments))
            threads[-1].start()
            while len(semaphore._queue) + len(order) < number:
                time.sleep(0.001)
        left.append("gone")
        threads[0].join()
    for thread in threads:
        thread.join()
    assert order == ["gone left", "heavy", "light"]


def test_texts_are_encoded_in_parts_of_bounded_work():
    texts = ["a"] * 70 + ["a" * 9000] + ["a" * 5000] * 3
    assert [len(part) for part in encoding._parts(texts)] == [64, 7, 2, 1]


def respond(exchange, send):
    """Returns once the request has given its place back."""

    async def run():
        ended = asyncio.Event()
        await work.Work(exchange, ended.set)({"type": "http"}, asyncio.Event().wait, send)
        await ended.wait()

    asyncio.run(run())


def answer_of(model, path, body):
    messages = []

    async def send(message):
        messages.append(message)

    content = bytearray(json.dumps(body | {"model": "m"}).encode())
    respond(Exchange(path, content, lambda _: model), send)
    return messages[0]["status"], b"".join(message["body"] for message in messages[1:])


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_stops_reading_is_given_up_with_little_sent(streams, monkeypatch):
    monkeypatch.setattr(work, "_SEND_SECONDS", 0.01)
    sent = []

    def chunks(cancelled):
        for _ in range(500 if streams else 1):
            yield {"text": "a" * (1000 if streams else 10**6)}

    async def send(message):
        sent.append(len(message.get("body", b"")))
        if len(sent) > 1:
            await asyncio.Event().wait()

    respond(SimpleNamespace(chunks=chunks, streams=streams), send)
    assert 0 < sum(sent) < 70_000


def failing_after(steps, model, monkeypatch):
    """Makes the runtime's own call raise, as it does when memory runs out."""
    backend, calls = model.engine.backend, []

    def guarded(call):
        def fail(*arguments):
            calls.append(None)
            if len(calls) > steps:
                raise RuntimeError("Failed to allocate memory")
            return call(*arguments)

        return fail

    if model.manifest.encoding:
        monkeypatch.setattr(backend, "encode", guarded(backend.encode))
    else:
        state = type(backend.new_buffers(1))
        monkeypatch.setattr(state, "run", guarded(state.run))


WRITING = {"messages": HELLO, "regex": "[0-9]{8}", "speculate": False}


@pytest.mark.parametrize(
    ("name", "path", "body", "steps"),
    [
        ("llama-gqa-tied", CHAT, WRITING, 0),
        ("llama-gqa-tied", CHAT, WRITING, 3),
        ("llama-gqa-tied", CHAT, WRITING | {"stream": True}, 0),
        ("llama-gqa-tied", "/v1/completions", {"prompt": "a", "num_beams": 2}, 1),
        ("bert", "/v1/embeddings", {"input": ["a"] * 70}, 1),
        ("bert-reranker", "/v1/rerank", {"query": "a", "documents": ["b"]}, 0),
    ],
)
def test_a_failure_of_the_runtime_is_a_500(name, path, body, steps, bundle, monkeypatch):
    model = edgellm.load(bundle(name))
    failing_after(steps, model, monkeypatch)
    status, content = answer_of(model, path, body)
    assert (status, b"Failed to allocate" in content) == (500, True)
    monkeypatch.undo()
    assert answer_of(model, path, body)[0] == 200


def test_a_stream_that_fails_ends_with_a_server_error(bundle, monkeypatch):
    model = edgellm.load(bundle())
    failing_after(3, model, monkeypatch)
    status, content = answer_of(model, CHAT, WRITING | {"stream": True})
    last = json.loads(content.rpartition(b"data: ")[2])
    assert (status, last["error"]["type"]) == (200, "server_error")


def test_a_failure_of_iree_is_a_500():
    failure = IreeBackend.failure(None, "run the bundle", RuntimeError("RESOURCE_EXHAUSTED"))
    assert Refusal.of(failure).status == 500


def test_too_little_memory_is_a_503(bundle, monkeypatch):
    model = edgellm.load(bundle())
    monkeypatch.setattr(host, "available_memory", lambda: 1000)
    assert answer_of(model, CHAT, WRITING)[0] == 503
