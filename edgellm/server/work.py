"""A request's work, on its own thread, with its results passed to the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from threading import Event, Thread

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgellm.server.errors import Json, Refusal
from edgellm.server.exchange import Exchange

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_JSON_HEADERS = [(b"content-type", b"application/json")]
_PIECE_BYTES = 1 << 16  # all that is left buffered for a client that stops reading
_SEND_SECONDS = 60


def json_response(body: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Work(Response):
    """The thread never waits for its client, so a slow one holds no slot.

    `on_end` is called once the thread has ended and the response has been sent or given up.
    """

    def __init__(self, exchange: Exchange, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._disconnected = Event()
        self._loop = asyncio.get_running_loop()
        self._results = asyncio.Queue[bytes | Json | Refusal | None]()
        self._unfinished = 2  # the thread and the response
        Thread(target=self._produce, args=(exchange,), daemon=True).start()

    def _produce(self, exchange: Exchange) -> None:
        """An event is queued as bytes. What is queued last is a whole answer, a refusal or None."""
        last: Json | Refusal | None = None
        try:
            with closing(exchange.chunks(self._disconnected.is_set)) as answer:
                for chunk in answer:
                    if self._disconnected.is_set():
                        break
                    if exchange.streams:
                        self._loop.call_soon_threadsafe(self._results.put_nowait, _event(chunk))
                    else:
                        last = chunk
        except Exception as error:
            last = Refusal.of(error)
        finally:
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._finish)
                self._loop.call_soon_threadsafe(self._results.put_nowait, last)

    def _finish(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._on_end()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            await receive()  # the body has been read, so this can only be a disconnect
            self._disconnected.set()

        watcher = asyncio.create_task(watch())
        try:
            first = await self._results.get()
            if isinstance(first, Refusal):
                await json_response(first.body, first.status)(scope, receive, send)
            elif isinstance(first, bytes):
                await self._send_events(first, send)
            else:
                await self._send_whole(first or {}, send)
        except asyncio.CancelledError:
            if not self._disconnected.is_set():
                raise
        finally:
            self._disconnected.set()
            watcher.cancel()
            self._finish()

    async def _send_events(self, result: bytes | Json | Refusal | None, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = bytearray()
        while isinstance(result, bytes):
            events += result
            if self._results.empty() or len(events) > _PIECE_BYTES:
                await self._send(bytes(events), send)
                events.clear()
            result = await self._results.get()
        end = _event(result.body) if isinstance(result, Refusal) else b"data: [DONE]\n\n"
        await self._send(bytes(events) + end, send, more=False)

    async def _send_whole(self, answer: Json, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        unsent = bytearray()
        for text in _encoded(answer):
            unsent += text
            while len(unsent) > _PIECE_BYTES:
                await self._send(bytes(unsent[:_PIECE_BYTES]), send)
                del unsent[:_PIECE_BYTES]
                await asyncio.sleep(0)  # sending yields only to a client that is behind
        await self._send(bytes(unsent), send, more=False)

    async def _send(self, piece: bytes, send: Send, more: bool = True) -> None:
        timer = self._loop.call_later(_SEND_SECONDS, self._give_up, asyncio.current_task())
        try:
            await send({"type": "http.response.body", "body": piece, "more_body": more})
        finally:
            timer.cancel()

    def _give_up(self, sending: "asyncio.Task[None] | None") -> None:
        self._disconnected.set()
        if sending:
            sending.cancel()


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def _encoded(answer: Json) -> Iterator[bytes]:
    """`data` may be an iterator, whose items then become text only as they are sent."""
    if (rows := answer.pop("data", None)) is None:
        yield msgspec.json.encode(answer)
        return
    yield msgspec.json.encode(answer | {"data": []}).removesuffix(b"]}")
    for index, row in enumerate(rows):
        yield b"," * (index > 0) + msgspec.json.encode(row)
    yield b"]}"
