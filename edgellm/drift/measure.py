"""Running a bundle and its Torch reference on the same text."""

from pathlib import Path

import numpy as np

from edgellm.bundle.manifest import CONFIG, Source
from edgellm.drift import metrics
from edgellm.drift.blame import Blame, CannotBlame, blame
from edgellm.drift.examples import first_divergence, worst_excerpts
from edgellm.drift.passages import default_text, first_scored, passages
from edgellm.drift.report import Drift, TaskDrift
from edgellm.drift.tasks import measure_task
from edgellm.errors import EdgellmError, whole_number
from edgellm.models.checkpoint.files import ADAPTER_CONFIG, Files, locate, on_hub
from edgellm.models.original import Original, read_checkpoint
from edgellm.models.reference import Reference
from edgellm.progress import progress
from edgellm.quant.sources import read_model
from edgellm.runtime.model import Model

_GREEDY_PROMPTS = 4


def measure(
    model: Model, reference: str | None, text: str | None, chunks: int, blamed: bool
) -> Drift | TaskDrift:
    text, continues = (
        default_text() if text is None else text,
        model.manifest.task == "text-generation",
    )
    whole_number("chunks", chunks, 1)
    cut = passages(model, text, chunks) if continues else []
    original = read_model(reference) if reference else _recorded_source(model.manifest.source)
    if original.model.vocab_size != model.manifest.vocab_size:
        raise EdgellmError(
            f"The reference has {original.model.vocab_size:,} tokens in its vocabulary, and the "
            f"bundle has {model.manifest.vocab_size:,}. Name the model that it was exported from."
        )
    source = original.source
    name = reference or " with ".join(s.location for s in (source, source.adapter) if s)
    if not continues:
        return measure_task(model, original, name, text, chunks)
    torch_model, scores, greedy = Reference(original.model, original.weights), [], []
    with progress("Comparing with Torch", len(cut), "passage") as bar:
        for index, passage in enumerate(cut):
            scores.append(_score(model, torch_model, passage))
            if index % -(-len(cut) // _GREEDY_PROMPTS) == 0:
                greedy.append(first_divergence(model, torch_model, passage))
            bar.update()
    blames: list[Blame] = []
    no_blame = None if blamed else "it was turned off"
    try:
        blames = blame(model, original, cut) if blamed else []
    except CannotBlame as reason:
        no_blame = str(reason)

    scored = [own[first_scored(passage) :] for own, passage in zip(scores, cut, strict=True)]
    return Drift(
        bundle=model.bundle.folder.resolve().name,
        precision=model.manifest.precision,
        provider=model.engine.provider,
        reference=name,
        passages=len(cut),
        tokens=sum(map(len, scored)),
        **metrics.figures(scored),
        max_kl=max(float(own["kl"].max()) for own in scored),
        intervals=metrics.intervals(scored),
        by_position=metrics.by_position(scores),
        greedy=sorted(greedy, key=lambda run: (run.bundle_token is None, run.same_tokens)),
        worst=worst_excerpts(model, cut, scores),
        blame=blames,
        no_blame=no_blame,
    )


def _score(model: Model, reference: Reference, passage: list[int]) -> metrics.Scores:
    """Half a passage at a time, which bounds the logits in memory."""
    first, sequence, scores = first_scored(passage), model.start(), []
    halves = [passage[:first], passage[first:-1]]
    for half, expected in zip(halves, reference.feed(halves), strict=True):
        targets = passage[sequence.length + 1 :][: len(half)]
        scores.append(
            metrics.score(sequence.feed(half, all_logits=True), expected.numpy(), targets)
        )
    return np.concatenate(scores)


def _recorded_source(source: Source) -> Original:
    adapter = _recorded_files(source.adapter, ADAPTER_CONFIG) if source.adapter else None
    return read_checkpoint(_recorded_files(source, CONFIG), adapter)


def _recorded_files(source: Source, marker: str) -> Files:
    if source.kind == "hub":
        return on_hub(source.location, source.revision, marker)
    files = locate(source.location, marker) if Path(source.location).is_dir() else None
    if files is None or files.source.revision != source.revision:
        raise EdgellmError(
            f"The bundle's source, {source.location}, {'has changed' if files else 'is gone'} "
            "since the export. Name the checkpoint to compare with in --reference."
        )
    return files
