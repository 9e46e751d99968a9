"""A request's work, on a thread of its own, with its results passed to the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from threading import Event, Thread

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgellm.server.errors import Json, Refusal
from edgellm.server.writing import Cancelled, Chunks

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Work(Response):
    """The thread never waits for its client, so a slow one holds no slot."""

    def __init__(
        self, chunks: Callable[[Cancelled], Chunks], on_end: Callable[[], None], *, stream: bool
    ) -> None:
        self._stream, self._gone = stream, Event()
        self._results = asyncio.Queue[Json | Refusal | None]()
        arguments = (chunks, on_end, asyncio.get_running_loop())
        Thread(target=self._produce, args=arguments, daemon=True).start()

    def _produce(
        self,
        chunks: Callable[[Cancelled], Chunks],
        on_end: Callable[[], None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        last = None
        try:
            with closing(chunks(self._gone.is_set)) as own:
                for chunk in own:
                    if self._gone.is_set():
                        break
                    loop.call_soon_threadsafe(self._results.put_nowait, chunk)
        except Exception as error:
            last = Refusal.of(error)
        finally:
            on_end()
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._results.put_nowait, last)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            await receive()  # the body has been read, so this can only be the hang-up
            self._gone.set()

        watcher = asyncio.create_task(watch())
        try:
            first = await self._results.get()
            if isinstance(first, Refusal):
                await json_response(first.body, first.status)(scope, receive, send)
            elif first and self._stream:
                await self._send_events(first, send)
            else:
                await json_response(first or {})(scope, receive, send)
        finally:
            self._gone.set()
            watcher.cancel()

    async def _send_events(self, result: Json | Refusal | None, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = b""
        while isinstance(result, dict):
            events += b"data: %b\n\n" % msgspec.json.encode(result)
            if self._results.empty():
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = b""
            result = await self._results.get()
        last = msgspec.json.encode(result.body) if result else b"[DONE]"
        await send({"type": "http.response.body", "body": events + b"data: %b\n\n" % last})
