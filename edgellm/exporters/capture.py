"""Capturing one step of a model, without its weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from edgellm.bundle.manifest import KvState, StateSpec
from edgellm.models import ops
from edgellm.models.causal_lm import CausalLM
from edgellm.models.step import Step, empty_state

PARAMETER_PREFIX = "model."


class _FlatStep(nn.Module):
    def __init__(self, model: CausalLM, state_names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.state_names = model, state_names

    def forward(self, inputs: list[Tensor], state: list[Tensor]) -> tuple[Tensor, ...]:
        ids, slots, positions, lengths, wanted = inputs
        step = Step(slots, positions, lengths, dict(zip(self.state_names, state, strict=True)))
        return self.model(ids, step, wanted), *step.state.values()


def capture(model: CausalLM, state: Sequence[StateSpec]) -> ExportedProgram:
    """A program from STEP_INPUTS and the state, to the logits and the next state."""
    tokens, wanted, slots = Dim("tokens"), Dim("wanted"), Dim("slots")
    windows = {spec.window for spec in state if isinstance(spec, KvState)}
    capacities = {window: Dim(f"cells_{window or 'all'}") for window in windows}
    # Sizes above 1 and unlike each other, so that none is taken for a constant.
    with torch.device("meta"):
        inputs = [torch.empty(size, dtype=torch.int64) for size in (5, 5, 5, 5, 3)]
        caches = list(empty_state(state, slots=2, cells=7).values())
    dynamic = (
        [{0: tokens}] * 4 + [{0: wanted}],
        [{0: slots} | ({2: capacities[s.window]} if isinstance(s, KvState) else {}) for s in state],
    )
    step = _FlatStep(model, [spec.name for spec in state]).eval()
    with model.tapped(ops.tap):
        return torch.export.export(step, (inputs, caches), dynamic_shapes=dynamic, strict=False)
