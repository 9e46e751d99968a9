"""Running a bundle and its Torch reference on the same text."""

from os import PathLike
from typing import Any

import numpy as np

from edgellm.analysis.drift import metrics
from edgellm.analysis.drift.blame import Blame, CannotBlame, apportioned, blame
from edgellm.analysis.drift.examples import first_divergence, worst_excerpts
from edgellm.analysis.drift.passages import choose_passages, documents_of, first_scored
from edgellm.analysis.drift.report import Drift, TaskDrift
from edgellm.analysis.drift.tasks import measure_task
from edgellm.errors import EdgellmError, whole_number
from edgellm.models.reference.runner import Reference
from edgellm.progress import progress
from edgellm.quant.sources import read_model, read_recorded
from edgellm.runtime.model import Model

_GREEDY_PROMPTS = 4


def measure(
    model: Model, reference: str | None, text: str | PathLike[str] | None, chunks: int, blamed: bool
) -> Drift | TaskDrift:
    manifest = model.manifest
    documents = documents_of(text, whole_number("chunks", chunks, 1))
    is_decoder = manifest.task == "text-generation"
    passages = choose_passages(model, documents, chunks) if is_decoder else []
    token_ids = [passage.ids for passage in passages]
    source_model = read_model(reference) if reference else read_recorded(manifest.source)
    if source_model.model.vocab_size != manifest.vocab_size:
        raise EdgellmError(
            f"The reference has {source_model.model.vocab_size:,} tokens in its vocabulary, and "
            f"the bundle has {manifest.vocab_size:,}. Name the model it was exported from."
        )
    source = source_model.source
    name = reference or " with ".join(s.location for s in (source, source.adapter) if s)
    compared = (model.bundle.folder.resolve().name, manifest.precision, model.engine.provider, name)
    if not is_decoder:
        texts, found = measure_task(model, source_model, documents, chunks)
        metric, agreement = next(iter(found.items()))
        return TaskDrift(*compared, manifest.task, texts, metric, agreement, found)
    torch_model = Reference(source_model.model, source_model.weights)
    scores, greedy = [], []
    with progress("Comparing with Torch", len(token_ids), "passage") as bar:
        for index, passage in enumerate(passages):
            scores.append(_score(model, torch_model, passage.ids))
            if index % -(-len(token_ids) // _GREEDY_PROMPTS) == 0:
                greedy.append(first_divergence(model, torch_model, passage.prompt))
            bar.update()
    blames: list[Blame] = []
    no_blame = None if blamed else "it was turned off"
    try:
        blames = blame(model, source_model, token_ids) if blamed else []
    except CannotBlame as reason:
        no_blame = str(reason)

    scored = [rows[first_scored(ids) :] for rows, ids in zip(scores, token_ids, strict=True)]
    figures: dict[str, Any] = metrics.figures(scored)
    return Drift(
        *compared,
        passages=len(token_ids),
        tokens=sum(map(len, scored)),
        **figures,
        max_kl=max(float(rows["kl"].max()) for rows in scored),
        intervals=metrics.intervals(scored),
        by_position=metrics.by_position(scores),
        greedy=sorted(greedy, key=lambda run: (run.bundle_token is None, run.same_tokens)),
        worst=worst_excerpts(model, token_ids, scores),
        blame=apportioned(blames, figures["mean_kl"]),
        no_blame=no_blame,
        chats=sum(passage.is_chat for passage in passages),
    )


def _score(model: Model, reference: Reference, passage: list[int]) -> metrics.Scores:
    """Half a passage at a time, which bounds the logits in memory."""
    first = first_scored(passage)
    sequence = model.start()
    scores = []
    halves = [passage[:first], passage[first:-1]]
    for half, expected in zip(halves, reference.feed(halves), strict=True):
        targets = passage[sequence.length + 1 :][: len(half)]
        logits = sequence.feed(half, all_logits=True)
        scores.append(metrics.score(logits, expected.numpy(), targets))
    return np.concatenate(scores)
