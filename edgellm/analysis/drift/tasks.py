"""The drift of an encoder or an encoder-decoder, by a metric that suits its task."""

import re
from collections.abc import Callable
from itertools import combinations, pairwise

import numpy as np
from numpy.typing import NDArray

from edgellm.analysis.drift import metrics
from edgellm.analysis.drift.passages import CHARACTERS_PER_TOKEN, TEXTS_PER_CHUNK
from edgellm.bundle.manifest import PROJECTIONS
from edgellm.checkpoints.source import SourceModel
from edgellm.data.layouts import Chat, Document
from edgellm.errors import EdgellmError
from edgellm.models.reference.runner import Reference
from edgellm.progress import progress
from edgellm.runtime.encoders.batches import Floats
from edgellm.runtime.encoders.pooling import FUNCTIONS
from edgellm.runtime.encoders.tasks import Encoder
from edgellm.runtime.model import Model

_TEXT_TOKENS = 128
_QUERIES = 4
_QUERY_WORDS = 8
_REPLY_TOKENS = 32
_KLS = ("mean_kl", "p99_kl")
_MASKED = slice(1, -1, 7)

Figures = dict[str, float]  # the task's main metric comes first


def measure_task(
    model: Model, source_model: SourceModel, documents: list[Document], chunks: int
) -> tuple[int, Figures]:
    """The number of texts, and the metrics on them."""
    manifest = model.manifest
    reference = Reference(source_model.model, source_model.weights)
    if source_model.model.task != manifest.task:
        raise EdgellmError(
            f"The reference is for {source_model.model.task}, and the bundle for "
            f"{manifest.task}. Name the model that it was exported from."
        )
    texts = _texts(model, documents, chunks * TEXTS_PER_CHUNK)
    if not (encoding := manifest.encoding):
        return len(texts), _replies(model, reference, texts)

    def run(step: dict[str, NDArray[np.int64]]) -> tuple[Floats, Floats]:
        outputs, hidden = reference.encode(step)
        return outputs.numpy(), hidden.numpy()

    in_torch = Encoder(manifest, model.text, source_model.text.files.get(PROJECTIONS), run)
    is_reranker = manifest.task == "sequence-classification" and encoding.output_size == 1
    measure = _ranks if is_reranker else _MEASURES[manifest.task]
    return len(texts), measure(model.encoder, in_torch, texts)


def _blocks(documents: list[Document], count: int, replies: bool) -> list[str]:
    """A lone text's paragraphs or lines, or else the records. A model that replies gets prompts."""
    if len(documents) == 1 and isinstance(text := documents[0], str):
        blocks = re.split(r"\n\s*\n", text.strip())
        return blocks if len(blocks) >= count else text.splitlines()
    blocks = []
    for document in documents:
        if not isinstance(document, Chat):
            blocks.append(document)
        elif replies:
            blocks.append("\n".join(message["content"] for message in document.prompt))
        else:
            blocks += (message["content"] for message in document.messages)
    return list(dict.fromkeys(blocks))  # chats repeat their system prompt


def _texts(model: Model, documents: list[Document], count: int) -> list[str]:
    """The blocks, with the long ones in parts, so that a pair of them fits too."""
    encoding = model.manifest.encoding
    limit = encoding.longest_text if encoding else model.manifest.context
    longest = min(_TEXT_TOKENS, limit // 3)
    texts: list[str] = []
    for block in filter(str.strip, _blocks(documents, count, replies=not encoding)):
        block = block[: count * longest * CHARACTERS_PER_TOKEN]
        offsets = model.text.encode_with_offsets(block).offsets
        edges = [0, *(start for start, end in offsets[longest::longest] if end), len(block)]
        texts += filter(None, (block[start:end].strip() for start, end in pairwise(edges)))
        if len(texts) >= count:
            break
    if len(texts) < 2:
        raise EdgellmError("The text is too short. Give at least two lines, or two records.")
    return texts[:count]


def _same_order(ours: Floats, theirs: Floats) -> float:
    """The share of pairs that both put in the same order, along the last axis."""
    first, second = np.array(list(combinations(range(ours.shape[-1]), 2))).T
    ahead = [scores[..., first] > scores[..., second] for scores in (ours, theirs)]
    return float(np.mean(ahead[0] == ahead[1]))


def _cosines(model: Encoder, reference: Encoder, texts: list[str]) -> Figures:
    embeddings = (encoder.embed(texts, truncate=True) for encoder in (model, reference))
    ours, theirs = map(FUNCTIONS["normalize"], embeddings)
    cosines = (ours * theirs).sum(1)
    return {
        "mean_cosine": float(cosines.mean()),
        "least_cosine": float(cosines.min()),
        "rank_agreement": _same_order(ours[:16] @ ours.T, theirs[:16] @ theirs.T),
    }


def _queries(texts: list[str]) -> list[str]:
    return [" ".join(text.split()[:_QUERY_WORDS])[:80] for text in texts]


def _ranks(model: Encoder, reference: Encoder, texts: list[str]) -> Figures:
    queries = _queries(texts[:: -(-len(texts) // _QUERIES)])
    ours, theirs = (
        np.stack([encoder.rerank(query, texts, truncate=True) for query in queries])
        for encoder in (model, reference)
    )
    return {
        "rank_agreement": _same_order(ours, theirs),
        "same_best_passage": float(np.mean(ours.argmax(1) == theirs.argmax(1))),
        "largest_score_change": float(np.abs(ours - theirs).max()),
    }


def _labels(model: Encoder, reference: Encoder, texts: list[str]) -> Figures:
    ours, theirs = (encoder.scores(texts, truncate=True) for encoder in (model, reference))
    return {
        "label_agreement": float(np.mean(ours.argmax(1) == theirs.argmax(1))),
        "largest_score_change": float(np.abs(ours - theirs).max()),
    }


def _token_labels(model: Encoder, reference: Encoder, texts: list[str]) -> Figures:
    same = []
    for text in texts:
        ids = model.text.encode(text)
        same.append(model.head(ids).argmax(1) == reference.head(ids).argmax(1))
    return {"label_agreement": float(np.concatenate(same).mean())}


def _masked_words(model: Encoder, reference: Encoder, texts: list[str]) -> Figures:
    mask_token = model.manifest.special_tokens.get("mask_token", "")
    mask = model.text.encode(mask_token, add_special_tokens=False)
    scores = []
    for text in texts:
        ids = np.array(model.text.encode(text))
        hidden = ids[_MASKED].tolist()
        ids[_MASKED] = mask[-1:] or hidden
        ours, theirs = (encoder.head(ids)[_MASKED] for encoder in (model, reference))
        scores.append(metrics.score(ours, theirs, hidden))
    found = metrics.figures(scores)
    return {"label_agreement": found["same_top_token"]} | {name: found[name] for name in _KLS}


def _answers(model: Encoder, reference: Encoder, texts: list[str]) -> Figures:
    pairs = zip((f"What about {query}?" for query in _queries(texts)), texts, strict=True)
    same = [model.answer(*pair).text == reference.answer(*pair).text for pair in pairs]
    return {"answer_agreement": float(np.mean(same))}


_MEASURES: dict[str, Callable[[Encoder, Encoder, list[str]], Figures]] = {
    "embedding": _cosines,
    "sequence-classification": _labels,
    "token-classification": _token_labels,
    "fill-mask": _masked_words,
    "question-answering": _answers,
}


def _replies(model: Model, reference: Reference, texts: list[str]) -> Figures:
    """The bundle answers greedily, and the reference predicts each token of that answer."""
    generation = model.manifest.generation
    start = [generation.decoder_start_token_id or 0]
    if generation.forced_bos_token_id is not None:  # no real reply lacks it
        start.append(generation.forced_bos_token_id)
    scores = []
    with progress("Comparing with Torch", len(texts), "text") as bar:
        for text in texts:
            source = model.text.encode(text)
            sequence = model.start(source)
            ids = list(start)
            logits: list[Floats] = []
            while len(logits) < _REPLY_TOKENS and not (logits and ids[-1] in generation.stop_ids):
                logits.append(sequence.feed(ids[sequence.length :]))
                ids.append(int(logits[-1].argmax()))
            expected = reference.logits(ids[:-1], first=len(start) - 1, source=source).numpy()
            scores.append(metrics.score(np.stack(logits), expected, ids[len(start) :]))
            bar.update()
    found = metrics.figures(scores)
    same_reply = float(np.mean([(rows["top"] == rows["reference_top"]).all() for rows in scores]))
    return {name: found[name] for name in ("same_top_token", *_KLS)} | {"same_reply": same_reply}
