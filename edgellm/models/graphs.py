"""How a model declares the graphs that it is exported as."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgellm.bundle.graphs import InputKind
from edgellm.bundle.state import KvState, StateSpec

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Axis:
    """An axis whose size varies from run to run."""

    name: str
    example: int  # above 1 and unlike the others, so that tracing takes none for a constant


TOKENS = Axis("tokens", 5)
SOURCE_TOKENS = Axis("source_tokens", 11)
_LOGIT_INDICES = Axis("wanted", 3)
_SLOTS = Axis("slots", 2)


@dataclass(frozen=True)
class Input:
    kind: InputKind
    shape: tuple[int | Axis, ...]
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Input]
    outputs: list[str]
    run: Callable[[Tensors], Sequence[Tensor]]  # from the inputs by name to the outputs in order
    layers: nn.ModuleList  # the residual stream between them is given names


def step_inputs(*names: str) -> dict[str, Input]:
    """Each has a value for every token, but for the logit indices, which graphs call `wanted`."""
    return {
        name: Input("step", (_LOGIT_INDICES if name == "wanted" else TOKENS,), torch.int64)
        for name in names
    }


def state_inputs(state: Iterable[StateSpec]) -> dict[str, Input]:
    return {s.name: Input("state", _state_shape(s), getattr(torch, s.dtype)) for s in state}


def _state_shape(spec: StateSpec) -> tuple[int | Axis, ...]:
    if not isinstance(spec, KvState):
        return _SLOTS, *spec.sizes
    # Caches of one window and stride are equally long, so they share an axis.
    stride = f"_by_{spec.stride}" if spec.stride > 1 else ""
    return _SLOTS, spec.heads, Axis(f"cells_{spec.window or 'all'}{stride}", 7), spec.entry_size
