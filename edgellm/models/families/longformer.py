"""Longformer: each token attends to a window, and to a few global tokens that attend to all.

As in transformers, the task picks those: the first token for a label, and the question for an
answer. So they always open the text.
"""

import torch
from torch import Tensor
from transformers import LongformerConfig

from edgellm.models.config import required
from edgellm.models.families import roberta
from edgellm.models.language_model import renames
from edgellm.models.layers.chunks import token_indices
from edgellm.models.layers.encoder import EncoderAttention, EncoderBlock, Sizes
from edgellm.models.layers.sparse import attend_rows
from edgellm.models.layers.weighted import Linear
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported

_GLOBALS = "global tokens"  # in the step: how many open each token's text
_PARTS = ("query_global", "key_global", "value_global")
_NAMES = {f"layers.N.attention.{p}": f"encoder.layer.N.attention.self.{p}" for p in _PARTS}


class WindowAttention(EncoderAttention):
    def __init__(self, sizes: Sizes, window: int, *, has_globals: bool) -> None:
        super().__init__(sizes.hidden, sizes.heads)
        if window < 2 or window % 2:
            raise unsupported("attention_window", window, "positive even widths")
        self.side = window // 2
        parts = dict.fromkeys(_PARTS, sizes.hidden)
        self.for_globals = Linear(sizes.hidden, parts, bias=True) if has_globals else None

    def forward(self, x: Tensor, step: Step) -> Tensor:
        assert step.starts is not None and step.spans is not None
        rows, starts = token_indices(x), step.starts
        leading = step.state[_GLOBALS]
        local = (rows >= starts + leading).long()
        first = torch.maximum(rows - self.side, starts + leading)
        count = torch.minimum(rows + self.side + 1, starts + step.spans) - first
        runs = [(starts, leading * local), (first, count * local)]
        y = attend_rows(self.qkv.split(x), self.heads, runs, 2 * self.side + 1)
        if self.for_globals is None:
            return y
        whole = [(starts, step.spans * (1 - local))]
        return y + attend_rows(self.for_globals.split(x), self.heads, whole, 1)


class Model(roberta.Model):
    config_class = LongformerConfig
    key_prefixes = ("longformer.", "")
    unused_keys = rf"{roberta.Model.unused_keys}|.*_global\.(weight|bias)"
    key_renames = (*renames(_NAMES), *roberta.Model.key_renames)

    def __init__(self, config: LongformerConfig) -> None:
        super().__init__(config)
        self.separator = config.sep_token_id

    def block(self, config: LongformerConfig, sizes: Sizes, layer: int) -> EncoderBlock:
        windows = config.attention_window
        window = windows if isinstance(windows, int) else windows[layer]
        has_globals = self.task in {"sequence-classification", "question-answering"}
        return EncoderBlock(sizes, WindowAttention(sizes, window, has_globals=has_globals))

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        step.state[_GLOBALS] = torch.full_like(ids, self.task == "sequence-classification")
        if self.task == "question-answering":
            separators = _counted(ids.eq(required(self.separator)).long(), step)
            last = step.starts + step.spans - 1  # type: ignore[operator]
            step.state[_GLOBALS] = _counted((separators == 0).long(), step).index_select(0, last)
        return super().embed(ids, step)


def _counted(marks: Tensor, step: Step) -> Tensor:
    """The marks in each token's text, up to and including the token."""
    assert step.starts is not None
    totals = marks.cumsum(0)
    return totals - (totals - marks).index_select(0, step.starts)
