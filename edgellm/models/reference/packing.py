"""Whole passages as one step of any kind of model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edgellm.bundle.steps import packed_texts
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.seq2seq import Seq2Seq
from edgellm.models.step import Step
from edgellm.models.text_encoder import TextEncoder

Passages = Sequence[Sequence[int]]


def pack(
    model: LanguageModel, passages: Passages, sources: Passages | None = None, device: str = "cpu"
) -> tuple[Tensor, Step]:
    """The ids and their step, with no state yet. Without `sources`, each passage is its own."""

    def packed(texts: Passages) -> tuple[Tensor, Step]:
        arrays = packed_texts(texts, model.padding_id if isinstance(model, TextEncoder) else None)
        inputs = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return inputs.pop("ids"), Step(state={}, source=None, **inputs)

    ids, step = packed(passages)
    if not isinstance(model, Seq2Seq):
        return ids, step
    sizes = ids.new_tensor([len(source) for source in sources or passages])
    starts, spans = (sizes.cumsum(0) - sizes)[step.slots], sizes[step.slots]
    return ids, replace(step, starts=starts, spans=spans, source=packed(sources or passages))


def every_output(model: LanguageModel, ids: Tensor) -> Tensor | None:
    """The `wanted` that gives a row for each token: its logits, or an encoder's hidden state."""
    return None if isinstance(model, TextEncoder) else torch.arange(len(ids), device=ids.device)
