"""From a request's bytes to its chunks, within the memory and the time that requests share."""

from collections.abc import Callable
from contextlib import ExitStack

from edgellm import system
from edgellm.runtime.model import Model
from edgellm.server import chats, completions, encoding, schemas
from edgellm.server.admission import Cancelled, FairSemaphore
from edgellm.server.responses import Chunks

ROUTES: dict[str, tuple[type[schemas.Body], Callable[..., Chunks]]] = {
    "/v1/chat/completions": (schemas.Chat, chats.chat),
    "/v1/completions": (schemas.Completion, completions.complete),
    "/v1/embeddings": (schemas.Embeddings, encoding.embed),
    "/v1/rerank": (schemas.Rerank, encoding.rerank),
}
_SMALL_BODY_BYTES = 32 << 10
# Parsing and templates hold the GIL, so more at once would only keep the event loop waiting.
_PREPARING = FairSemaphore(1)
# A request that takes more than its share when parsed waits, as bytes, for some of this memory.
_SHARE_BYTES, _PARSED_BYTES = 4 << 20, FairSemaphore(64 << 20)


class Exchange:
    def __init__(self, path: str, content: bytearray, find_model: Callable[[str], Model]) -> None:
        self._path, self._content, self._find_model = path, content, find_model
        self.streams = False  # known once the body is parsed

    def chunks(self, cancelled: Cancelled) -> Chunks:
        with ExitStack() as working, ExitStack() as preparing:

            def take_turn() -> None:
                if len(self._content) > _SMALL_BODY_BYTES:
                    preparing.enter_context(_PREPARING.held(cancelled))

            def prepared_and_cancelled() -> bool:
                preparing.close()  # a route first asks when it is about to wait for its model
                return cancelled()

            take_turn()
            if (size := schemas.parsed_size(self._content)) > _SHARE_BYTES:
                preparing.close()
                working.enter_context(_PARSED_BYTES.held(cancelled, size))
                working.callback(system.release_freed_memory)
                take_turn()
            yield from self._answer(prepared_and_cancelled)

    def _answer(self, cancelled: Cancelled) -> Chunks:
        kind, route = ROUTES[self._path]
        body = schemas.parsed(self._content, kind)
        self._content.clear()
        self.streams = getattr(body, "stream", False)
        yield from route(self._find_model(body.model), body, cancelled)
