"""Packing whole passages into one step, for any kind of model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edgellm.bundle.state import KvDtype
from edgellm.bundle.steps import packed_texts
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.seq2seq import Seq2Seq
from edgellm.models.step import Step, empty_state
from edgellm.models.text_encoder import TextEncoder

Passages = Sequence[Sequence[int]]


def pack(
    model: LanguageModel, passages: Passages, sources: Passages | None = None, device: str = "cpu"
) -> tuple[Tensor, Step]:
    """The ids and their step, with no state yet. A passage is its own source by default."""

    def packed(texts: Passages) -> tuple[Tensor, Step]:
        arrays = packed_texts(texts, model.padding_id if isinstance(model, TextEncoder) else None)
        inputs = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return inputs["ids"], Step.of(inputs, {})

    ids, step = packed(passages)
    if not isinstance(model, Seq2Seq):
        return ids, step
    sizes = ids.new_tensor([len(source) for source in sources or passages])
    starts = (sizes.cumsum(0) - sizes)[step.slots]
    source = packed(sources or passages)
    return ids, replace(step, starts=starts, spans=sizes[step.slots], source=source)


def pack_sequence(
    model: LanguageModel,
    ids: Sequence[int],
    source: Sequence[int] | None = None,
    kv_dtype: KvDtype = "float32",
    device: str = "cpu",
) -> tuple[Tensor, Step]:
    """One whole sequence, with empty state that has room for it."""
    tokens, step = pack(model, [ids], [source] if source else None, device)
    with torch.device(device):
        step.state.update(empty_state(model.state_specs(kv_dtype), 1, len(ids)))
    return tokens, step


def all_logit_indices(model: LanguageModel, ids: Tensor) -> Tensor | None:
    """Asks for a row of output for each token: its logits, or an encoder's hidden state."""
    return None if isinstance(model, TextEncoder) else torch.arange(len(ids), device=ids.device)
