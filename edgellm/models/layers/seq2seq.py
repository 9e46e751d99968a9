"""What the encoder-decoders share."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgellm import ops
from edgellm.bundle.manifest import ENCODER
from edgellm.bundle.state import StateSpec
from edgellm.models.graphs import SOURCE_TOKENS, Graph, Input, Tensors, state_inputs, step_inputs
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
        self.name = f"source.{layer}"
        self.heads, self.scale = heads, scale

    def forward(self, x: Tensor, step: Step) -> Tensor:
        k, v = ops.split(step.state[self.name], self.kv.parts.values())
        operands = (self.q(x), k, v, step.starts, step.spans, None, None, None)
        return self.out(ops.full_attention(*operands, self.heads, self.scale))


class Seq2Seq(LanguageModel):
    """The encoder runs once, and leaves each decoder layer the keys and values of the source."""

    task = "text2text"
    harmless_options = (("is_encoder_decoder", True),)
    table_name = "shared.weight"

    encoder_layers: nn.ModuleList
    layers: nn.ModuleList

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        architecture = (config.architectures or ["ForConditionalGeneration"])[0]
        if not architecture.endswith(("ForConditionalGeneration", "WithLMHeadModel")):
            raise unsupported("architectures", architecture, "ForConditionalGeneration")

    def inputs(self, state: Sequence[StateSpec]) -> dict[str, Input]:
        source = {n: Input("source", (SOURCE_TOKENS, w)) for n, w in self.source_widths().items()}
        return super().inputs(()) | step_inputs("starts", "spans") | state_inputs(state) | source

    def graphs(self, state: Sequence[StateSpec]) -> dict[str, Graph]:
        def run(given: Tensors) -> list[Tensor]:
            return list(self.read_source(given["ids"], Step.of(given, {})).values())

        inputs = step_inputs("ids", "positions", "starts", "spans")
        encoder = Graph(inputs, list(self.source_widths()), run, self.encoder_layers)
        return super().graphs(state) | {ENCODER: encoder}

    def source_widths(self) -> dict[str, int]:
        return {m.name: len(m.kv.weight) for m in self.modules() if isinstance(m, CrossAttention)}

    def read_source(self, ids: Tensor, step: Step) -> dict[str, Tensor]:
        x = self.encode(ids, step)
        return {m.name: m.kv(x) for m in self.modules() if isinstance(m, CrossAttention)}

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        if step.source and not self.source_widths().keys() <= step.state.keys():
            step.state.update(self.read_source(*step.source))
        return self.decode(ids, step, logit_indices)

    def encode(self, ids: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def decode(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        raise NotImplementedError
