"""What every encoder gives the rest of edgellm."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from edgellm.bundle.encoding import PoolingMode
from edgellm.bundle.graphs import HIDDEN
from edgellm.bundle.manifest import GRAPH
from edgellm.bundle.state import StateSpec
from edgellm.models.graphs import Graph, Input, Tensors, step_inputs
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.weighted import Embedding
from edgellm.models.step import Indices, Step, select


class TextEncoder(LanguageModel):
    """It keeps no state. Without `logit_indices`, it gives every token's last hidden state."""

    pooling: ClassVar[tuple[PoolingMode, ...]] = ("mean",)  # unless the checkpoint says otherwise
    padding_id: int | None = None  # if positions count on from it

    layers: nn.ModuleList
    types: Embedding | None
    hidden_size: int
    output_size: int

    def forward(self, ids: Tensor, step: Step, logit_indices: Indices) -> Tensor:
        x = run_layers(self.layers, self.embed(ids, step), step)
        return x if logit_indices is None else self.head(select(x, logit_indices))

    def inputs(self, state: Sequence[StateSpec]) -> dict[str, Input]:
        return step_inputs("ids", "positions", "types", "starts", "spans", "wanted")

    def graphs(self, state: Sequence[StateSpec]) -> dict[str, Graph]:
        def run(given: Tensors) -> list[Tensor]:
            hidden = self(given["ids"], Step.of(given, {}), None)
            return [self.head(select(hidden, given["wanted"])), hidden]

        return {GRAPH: Graph(self.inputs(state), ["logits", HIDDEN], run, self.stack())}

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def head(self, x: Tensor) -> Tensor:
        return self.lm_logits(x)
