"""Embeddings and reranking."""

import base64
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from edgellm.errors import EdgellmError
from edgellm.runtime.encoders.batches import Floats, grouped
from edgellm.runtime.model import Model
from edgellm.server.admission import Cancelled, FairSemaphore
from edgellm.server.errors import Json
from edgellm.server.responses import Chunks
from edgellm.server.schemas import Embeddings, Rerank

# Requests take turns a part at a time, so that a query need not wait for a whole corpus.
_PART_CHARACTERS = 8192
_MIN_CHARACTERS = 128  # that a text counts for, so a part has at most 64
_ENCODING = FairSemaphore(2)  # one can tokenize while the other uses every core


def _parts(texts: list[str]) -> Iterator[list[str]]:
    return grouped(texts, lambda text: max(len(text), _MIN_CHARACTERS), _PART_CHARACTERS)


def _in_parts(
    call: Callable[[list[str]], tuple[Floats, int]], texts: list[str], cancelled: Cancelled
) -> tuple[list[Floats], Json]:
    """Each part's results, and the usage."""
    results: list[Floats] = []
    tokens = 0
    for part in _parts(texts):
        with _ENCODING.held(cancelled):
            try:
                result, count = call(part)
            except EdgellmError as error:
                if done := sum(map(len, results)):
                    error.args = (f"After the first {done} texts: {error}",)
                raise
        results.append(result)
        tokens += count
    return results, {"prompt_tokens": tokens, "total_tokens": tokens}


def embed(model: Model, body: Embeddings, cancelled: Cancelled) -> Chunks:
    texts = [body.input] if isinstance(body.input, str) else body.input
    call = partial(model.embed_counted, prompt_name=body.prompt_name, truncate=body.truncate)
    parts, usage = _in_parts(call, texts, cancelled)
    if body.dimensions not in (None, size := parts[0].shape[1]):
        raise EdgellmError(f"This model's embeddings have {size} dimensions, and no other size.")
    data = _rows(parts, as_floats=body.encoding_format == "float")
    yield {"object": "list", "model": body.model, "data": data, "usage": usage}


def _rows(parts: list[Floats], *, as_floats: bool) -> Iterator[Json]:
    """Made as they are sent, since Python's floats take eight times the memory."""
    for index, vector in enumerate(chain(*parts)):
        row = vector.tolist() if as_floats else base64.b64encode(vector.tobytes()).decode()
        yield {"object": "embedding", "index": index, "embedding": row}


def rerank(model: Model, body: Rerank, cancelled: Cancelled) -> Chunks:
    call = partial(model.rerank_counted, body.query, truncate=body.truncate)
    parts, usage = _in_parts(call, body.documents, cancelled)
    scores = np.concatenate(parts)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    ]
    yield {"object": "list", "model": body.model, "results": results, "usage": usage}
