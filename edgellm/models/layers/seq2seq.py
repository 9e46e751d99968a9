"""What the encoder-decoders share."""

from typing import Any

from torch import Tensor, nn

from edgellm import ops
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.weighted import Linear
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported


class CrossAttention(nn.Module):
    def __init__(
        self, layer: int, hidden: int, heads: int, size: int, scale: float, *, bias: bool
    ) -> None:
        super().__init__()
        self.q = Linear(hidden, heads * size, bias=bias)
        self.kv = Linear(hidden, dict.fromkeys("kv", heads * size), bias=bias)
        self.out = Linear(heads * size, hidden, bias=bias)
        self.name, self.heads, self.scale = f"source.{layer}", heads, scale

    def forward(self, x: Tensor, step: Step) -> Tensor:
        k, v = ops.split(step.state[self.name], self.kv.parts.values())
        spans, relative = (step.starts, step.spans), (None, None, None)
        return self.out(
            ops.full_attention(self.q(x), k, v, *spans, *relative, self.heads, self.scale)
        )


class Seq2Seq(LanguageModel):
    """The encoder runs once, and leaves each decoder layer the keys and values of the source."""

    task = "text2text"
    step_inputs = (*LanguageModel.step_inputs, "starts", "spans")
    harmless_options = (("is_encoder_decoder", True),)
    table_name = "shared.weight"

    encoder_layers: nn.ModuleList
    layers: nn.ModuleList

    def __init__(self, config: Any) -> None:
        super().__init__()
        architecture = (config.architectures or ["ForConditionalGeneration"])[0]
        if not architecture.endswith(("ForConditionalGeneration", "WithLMHeadModel")):
            raise unsupported("architectures", architecture, "ForConditionalGeneration")

    def source_widths(self) -> dict[str, int]:
        return {m.name: len(m.kv.weight) for m in self.modules() if isinstance(m, CrossAttention)}

    def read_source(self, ids: Tensor, step: Step) -> dict[str, Tensor]:
        x = self.encode(ids, step)
        return {m.name: m.kv(x) for m in self.modules() if isinstance(m, CrossAttention)}

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        if step.source and not self.source_widths().keys() <= step.state.keys():
            step.state.update(self.read_source(*step.source))
        return self.decode(ids, step, wanted)

    def encode(self, ids: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def decode(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        raise NotImplementedError
