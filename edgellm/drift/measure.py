"""Running a bundle and its Torch reference on the same text."""

from dataclasses import dataclass
from pathlib import Path

from edgellm.bundle.manifest import Source
from edgellm.drift.metrics import Totals, perplexity
from edgellm.drift.passages import default_text, first_scored, passages
from edgellm.errors import EdgellmError
from edgellm.models.checkpoint.files import locate, on_hub
from edgellm.models.original import Original, read_checkpoint
from edgellm.models.reference import Reference
from edgellm.progress import progress
from edgellm.quant.sources import read_model
from edgellm.runtime.model import Model


@dataclass(frozen=True)
class Drift:
    reference: str
    passages: int
    tokens: int
    mean_kl: float  # KL(reference || bundle), in nats
    same_top_token: float
    perplexity: float
    reference_perplexity: float


def measure(model: Model, reference: str | None, text: str | None, chunks: int) -> Drift:
    cut = passages(model, default_text() if text is None else text, chunks)
    original = read_model(reference) if reference else _recorded_source(model.manifest.source)
    if original.model.vocab_size != model.manifest.vocab_size:
        raise EdgellmError(
            f"The reference has {original.model.vocab_size:,} tokens in its vocabulary, and the "
            f"bundle has {model.manifest.vocab_size:,}. Name the model that it was exported from."
        )
    torch_model, totals = Reference(original.model, original.weights), Totals()
    with progress("Comparing with Torch", len(cut), "passage") as bar:
        for passage in cut:
            first, inputs = first_scored(passage), passage[:-1]
            expected = torch_model.logits(inputs, first=first, chunks=[first, len(inputs) - first])
            sequence = model.start()
            sequence.feed(inputs[:first])
            logits = sequence.feed(inputs[first:], all_logits=True)
            totals.add(logits, expected.numpy(), passage[first + 1 :])
            bar.update()
    return Drift(
        reference=reference or original.source.location,
        passages=len(cut),
        tokens=totals.tokens,
        mean_kl=totals.kl / totals.tokens,
        same_top_token=totals.same_top_token / totals.tokens,
        perplexity=perplexity(totals.loss, totals.tokens),
        reference_perplexity=perplexity(totals.reference_loss, totals.tokens),
    )


def _recorded_source(source: Source) -> Original:
    if source.kind == "hub":
        return read_checkpoint(on_hub(source.location, source.revision))
    files = locate(source.location) if Path(source.location).is_dir() else None
    if files is None or files.source != source:
        raise EdgellmError(
            f"The bundle's source, {source.location}, {'has changed' if files else 'is gone'} "
            "since the export. Name the checkpoint to compare with in --reference."
        )
    return read_checkpoint(files)
