"""Embeddings and reranking."""

import base64
from collections.abc import Callable, Sequence

import numpy as np

from edgellm.errors import EdgellmError
from edgellm.runtime.encoders.batches import Floats
from edgellm.runtime.model import Model
from edgellm.server.bodies import Embeddings, Rerank
from edgellm.server.writing import Cancelled, Chunks

_TEXTS_AT_ONCE = 64  # between looks at whether the client is still there


def _in_parts(
    call: Callable[[list[str]], Floats], texts: list[str], cancelled: Cancelled
) -> Floats:
    parts = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        if cancelled():
            raise EdgellmError("The client has left.")
        try:
            parts.append(call(texts[start : start + _TEXTS_AT_ONCE]))
        except EdgellmError as error:
            raise (
                type(error)(f"After the first {start} texts: {error}") if start else error
            ) from None
    return np.concatenate(parts)


def _tokens(model: Model, texts: Sequence[str | tuple[str, str]]) -> dict[str, int]:
    assert model.manifest.encoding
    cut = model.tokenizer.encode_all(texts, model.manifest.encoding.longest_text, False)
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, cut)))


def embed(model: Model, body: Embeddings, cancelled: Cancelled) -> Chunks:
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors = _in_parts(
        lambda own: model.embed(own, prompt_name=body.prompt_name, truncate=body.truncate),
        texts,
        cancelled,
    )
    if body.dimensions not in (None, size := vectors.shape[1]):
        raise EdgellmError(f"This model's embeddings have {size} dimensions, and no other size.")
    as_floats = body.encoding_format == "float"
    rows = [v.tolist() if as_floats else base64.b64encode(v.tobytes()).decode() for v in vectors]
    data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
    yield {"object": "list", "model": body.model, "data": data, "usage": _tokens(model, texts)}


def rerank(model: Model, body: Rerank, cancelled: Cancelled) -> Chunks:
    query, texts = body.query, body.documents
    scores = _in_parts(
        lambda own: model.rerank(query, own, truncate=body.truncate), texts, cancelled
    )
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    ]
    usage = _tokens(model, [(query, text) for text in texts])
    yield {"object": "list", "model": body.model, "results": results, "usage": usage}
