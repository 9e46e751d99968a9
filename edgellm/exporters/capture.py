"""Capturing the graphs that a model declares, without its weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from edgellm import ops
from edgellm.bundle.graphs import InputKinds, lowering_inputs
from edgellm.bundle.state import StateSpec
from edgellm.models.graphs import Axis, Graph
from edgellm.models.language_model import LanguageModel

PARAMETER_PREFIX = "model."


@dataclass(frozen=True)
class Capture:
    program: ExportedProgram
    inputs: list[str]
    outputs: list[str]


class _Traced(nn.Module):
    """A graph with positional inputs. It holds the model, so that the weights keep their names."""

    def __init__(self, model: LanguageModel, graph: Graph) -> None:
        super().__init__()
        self.model = model
        self.declared = graph

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.declared.run(dict(zip(self.declared.inputs, inputs, strict=True))))


def capture(model: LanguageModel, state: Sequence[StateSpec]) -> dict[str, Capture]:
    """Each graph of a bundle, by the name of its file."""
    return {file: capture_graph(model, graph) for file, graph in model.graphs(state).items()}


def capture_graph(model: LanguageModel, graph: Graph) -> Capture:
    dim = cache(Dim)  # axes of one name must be one object
    examples, dynamic = [], []
    for declared in graph.inputs.values():
        shape = [size.example if isinstance(size, Axis) else size for size in declared.shape]
        examples.append(torch.empty(shape, dtype=declared.dtype, device="meta"))
        dynamic.append(
            {i: dim(a.name) for i, a in enumerate(declared.shape) if isinstance(a, Axis)}
        )
    traced = _Traced(model, graph).eval()
    with model.tapped(ops.tap, graph.layers):
        program = torch.export.export(traced, (examples,), dynamic_shapes=(dynamic,), strict=False)
    return Capture(program, list(graph.inputs), graph.outputs)


def input_kinds(
    model: LanguageModel,
    state: Sequence[StateSpec],
    host_tables: Iterable[str],
    inputs: Mapping[str, Iterable[str]],
) -> dict[str, InputKinds]:
    """The manifest's `graphs`, from the names of the inputs that each lowered graph takes."""
    kinds = lowering_inputs(state, host_tables)
    for graph in model.graphs(state).values():
        kinds |= {name: declared.kind for name, declared in graph.inputs.items()}
    return {graph: {name: kinds[name] for name in names} for graph, names in inputs.items()}
