"""The routes, their limits, and running them."""

import asyncio
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from threading import BoundedSemaphore
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from edgellm.errors import EdgellmError, RunFailed
from edgellm.runtime.model import Model
from edgellm.server.access import check_access, is_loopback
from edgellm.server.errors import Json, Refusal
from edgellm.server.exchange import ROUTES, Exchange
from edgellm.server.work import Work, json_response

MOST_BODY_BYTES = 4 << 20
_BODY_SECONDS = 30
_DRAIN_SECONDS = 120


class _Routes:
    def __init__(self, models: Mapping[str, Model], api_key: str | None, queue: int) -> None:
        self._models = models
        self._api_key = api_key
        self._started = int(time.time())
        self._queue = queue
        self._admitted = BoundedSemaphore(queue)

    async def health(self, request: Request) -> Response:
        answer: Json = {"status": "ok"}
        details: Json = {"models": {name: m.scheduler.load for name, m in self._models.items()}}
        try:
            for model in self._models.values():
                await asyncio.to_thread(model.engine.check_weights)  # it may read a whole file
        except RunFailed as error:
            answer["status"], details["error"] = "failed", str(error)
        with suppress(Refusal):  # a supervisor needs no key to see that it is up
            check_access(request.headers, self._api_key)
            answer |= details
        return json_response(answer, 503 if "error" in details else 200)

    async def models(self, request: Request) -> Response:
        check_access(request.headers, self._api_key)
        if name := request.path_params.get("name"):
            return json_response(self._described(name))
        return json_response({"object": "list", "data": list(map(self._described, self._models))})

    async def work(self, request: Request) -> Response:
        check_access(request.headers, self._api_key)
        if not self._admitted.acquire(blocking=False):
            message = f"The server has its limit of {self._queue} requests. Try again shortly."
            raise Refusal(429, message, "rate_limit_exceeded")
        try:
            exchange = Exchange(request.scope["path"], await _content(request), self._model)
            return Work(exchange, self._admitted.release)
        except BaseException:
            self._admitted.release()
            raise

    def _model(self, name: str) -> Model:
        if name not in self._models:
            message = f"There is no model {name[:200]!r}. There is {', '.join(self._models)}."
            raise Refusal(404, message, "model_not_found")
        return self._models[name]

    def _described(self, name: str) -> Json:
        manifest = self._model(name).manifest
        standard = {"id": name, "object": "model", "created": self._started, "owned_by": "edgellm"}
        return standard | {"task": manifest.task, "context": manifest.context}


async def _content(request: Request) -> bytearray:
    too_large = Refusal(413, f"A request's body may have {MOST_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large

    async def read() -> bytearray:
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > MOST_BODY_BYTES:
                raise too_large
        return content

    try:
        return await asyncio.wait_for(read(), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect) as error:
        raise Refusal(408, f"The body did not arrive in {_BODY_SECONDS} seconds.") from error


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    refusal = Refusal.of(error)
    return json_response(refusal.body, refusal.status)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Done before the models load, so that a bad address is found at once."""
    if not api_key and not is_loopback(host):
        raise EdgellmError(
            f"Other machines could reach {host or 'that address'}, so it needs an API key. Set "
            "EDGELLM_API_KEY."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise EdgellmError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another address or "
            "--port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small packet
    return listener


def serve(
    models: Mapping[str, Model], listener: socket.socket, api_key: str | None, queue: int
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in flight are answered."""
    handlers = _Routes(models, api_key, queue)
    routes = [
        Route("/health", handlers.health),
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.models),
        *(Route(path, handlers.work, methods=["POST"]) for path in ROUTES),
    ]
    refusals: dict[Any, Any] = dict.fromkeys((EdgellmError, HTTPException), _refuse)
    config = uvicorn.Config(
        Starlette(routes=routes, exception_handlers=refusals),
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has drained, which would end us with an error.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])
