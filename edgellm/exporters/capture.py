"""Capturing one step of a model, without its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from edgellm import ops
from edgellm.bundle.manifest import ENCODER, GRAPH, HIDDEN, KvState, StateSpec
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.seq2seq import Seq2Seq
from edgellm.models.step import Step, empty_state
from edgellm.models.text_encoder import TextEncoder

PARAMETER_PREFIX = "model."
_SOURCE_INPUTS = ("ids", "positions", "starts", "spans")

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram
    inputs: list[str]
    outputs: list[str]


class _Flat(nn.Module):
    def __init__(
        self, model: LanguageModel, names: list[str], run: Callable[[Tensors], Tensors]
    ) -> None:
        super().__init__()
        self.model, self.names, self.run = model, names, run

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        results = self.run(dict(zip(self.names, inputs, strict=True)))
        return tuple(results.values())


def _step(given: Tensors, state: Tensors) -> Step:
    """An input that a model lacks is never read, so any other may stand in for it."""
    positions = given["positions"]
    slots, lengths = (given.get(name, positions) for name in ("slots", "lengths"))
    starts, spans, types = map(given.get, ("starts", "spans", "types"))
    return Step(slots, positions, lengths, state, starts, spans, types)


def _capture(
    model: LanguageModel,
    names: Sequence[str],
    others: dict[str, tuple[Tensor, dict[int, Dim]]],
    run: Callable[[Tensors], Tensors],
    outputs: list[str],
) -> Capture:
    tokens, wanted = Dim("tokens"), Dim("wanted")
    # Sizes above 1 and unlike each other, so that none is taken for a constant.
    inputs = {
        name: (
            torch.empty(3 if name == "wanted" else 5, dtype=torch.int64, device="meta"),
            {0: wanted if name == "wanted" else tokens},
        )
        for name in names
    } | others
    examples, shapes = (list(part) for part in zip(*inputs.values(), strict=True))
    flat = _Flat(model, list(inputs), run).eval()
    program = torch.export.export(flat, (examples,), dynamic_shapes=(shapes,), strict=False)
    return Capture(program, list(inputs), outputs)


def capture(model: LanguageModel, state: Sequence[StateSpec]) -> dict[str, Capture]:
    """Each graph of a bundle, by the name of its file."""
    if isinstance(model, TextEncoder):

        def encode(given: Tensors) -> Tensors:
            hidden = model(given["ids"], _step(given, {}), None)
            return {"logits": model.head(hidden.index_select(0, given["wanted"])), HIDDEN: hidden}

        with model.tapped(ops.tap):
            return {GRAPH: _capture(model, model.step_inputs, {}, encode, ["logits", HIDDEN])}

    slots, rows = Dim("slots"), Dim("source_tokens")
    windows = {(spec.window, spec.stride) for spec in state if isinstance(spec, KvState)}
    cells = {
        (window, stride): Dim(f"cells_{window or 'all'}" + f"_by_{stride}" * (stride > 1))
        for window, stride in windows
    }
    sources = model.source_widths() if isinstance(model, Seq2Seq) else {}
    with torch.device("meta"):
        caches = empty_state(state, slots=2, cells=7)
        others = {
            s.name: (
                caches[s.name],
                {0: slots} | ({2: cells[s.window, s.stride]} if isinstance(s, KvState) else {}),
            )
            for s in state
        }
        others |= {name: (torch.empty(11, width), {0: rows}) for name, width in sources.items()}

    def advance(given: Tensors) -> Tensors:
        step = _step(given, {name: given[name] for name in others})
        logits = model(given["ids"], step, given["wanted"])
        return {"logits": logits} | {spec.name: step.state[spec.name] for spec in state}

    outputs = ["logits", *(f"{spec.name}.next" for spec in state)]
    with model.tapped(ops.tap):
        graphs = {GRAPH: _capture(model, model.step_inputs, others, advance, outputs)}
    if isinstance(model, Seq2Seq):

        def read(given: Tensors) -> Tensors:
            return model.read_source(given["ids"], _step(given, {}))

        with model.tapped(ops.tap, model.encoder_layers):
            graphs[ENCODER] = _capture(model, _SOURCE_INPUTS, {}, read, list(sources))
    return graphs
