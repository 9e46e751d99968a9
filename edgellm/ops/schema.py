"""An op's schema, which is read from the signature of its eager definition.

Tensors are inputs and numbers are attributes. Bundles store op names, attribute names and the
order of inputs, so a new input goes last and a new attribute needs a default.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin

import torch
from torch import Tensor

# Beside `Tensor`, which is float32, an input or output may be annotated as one of these.
Indices = Annotated[Tensor, "int64"]
Weight = Annotated[Tensor, "weight"]  # a matrix in any weight format; its node also takes scales
Cache = Annotated[Tensor, "cache"]  # [slots, heads, capacity, entry size], in any cache type
State = Annotated[Tensor, "state"]  # float32 [slots, ...]
Scales = Annotated[Tensor, "float16"]

_TORCH_TYPES = {int: "SymInt", float: "float", Tensor | None: "Tensor?"}
_KERNEL_SUFFIXES = {
    Weight: {"float32": "", "float16": "Half", "uint8": "Packed"},
    Cache: {"float32": "", "float16": "Half", "int8": "Int8"},
}


@dataclass(frozen=True)
class Schema:
    """A `call` has an op's arguments by name."""

    definition: Callable[..., Any]
    # Of the outputs that are not state. By default there is one, shaped like the first input.
    shapes: Callable[[Any], list[tuple[int, ...]]] | None = None
    flops: Callable[[Any, int], int] = lambda call, context: 0  # for one token
    # Attributes that a node takes from its inputs' shapes, which fusion and quantization hide.
    derived: Mapping[str, Callable[[Any], int]] = field(default_factory=dict)
    # What only fusion sets: optional inputs with their types, and attributes with their defaults.
    fused: Mapping[str, Any] = field(default_factory=dict)
    # Inputs that may be columns of a wider tensor, each with the attribute for its first column.
    offsets: Mapping[str, str] = field(default_factory=dict)
    typed_by: str | None = None  # where ONNX Runtime needs a kernel for each type of this input
    hints: tuple[str, ...] = ()  # attributes that change no result
    recompute: bool = False  # whether autograd should rerun it, and not save a state per token

    @property
    def name(self) -> str:
        return self.definition.__name__

    @property
    def op_type(self) -> str:
        return self.name.title().replace("_", "")

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {name: p.annotation for name, p in signature(self.definition).parameters.items()}

    @cached_property
    def options(self) -> dict[str, Any]:
        """The definition's optional arguments, each with its value when unused."""
        parameters = signature(self.definition).parameters.values()
        absent = {p.name: None for p in parameters if p.annotation == Tensor | None}
        return absent | {p.name: p.default for p in parameters if p.default is not p.empty}

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """A node's inputs in order, with their types. Scales follow the last weight."""
        given = [item for item in self.arguments.items() if item[0] not in self.fused]
        inputs = [item for item in (*given, *self.fused.items()) if item[0] not in self.attributes]
        weights = [index for index, (_, kind) in enumerate(inputs) if kind is Weight]
        for index in reversed(weights):
            inputs.insert(weights[-1] + 1, (scales_of(inputs[index][0]), Scales))
        return dict(inputs)

    @cached_property
    def attributes(self) -> dict[str, type]:
        given = self.arguments | {name: type(value) for name, value in self.defaults.items()}
        numbers = {name: kind for name, kind in given.items() if kind in {int, float}}
        return numbers | dict.fromkeys(self.derived, int)

    @cached_property
    def defaults(self) -> dict[str, float]:
        """What an attribute means where a stored node lacks it."""
        given = {**self.options, **self.fused, **dict.fromkeys(self.offsets.values(), 0)}
        return {name: value for name, value in given.items() if isinstance(value, int | float)}

    @cached_property
    def outputs(self) -> tuple[Any, ...]:
        result = signature(self.definition).return_annotation
        return get_args(result) if get_origin(result) is tuple else (result,)

    @cached_property
    def state(self) -> dict[str, int]:
        """The inputs that it updates, each with the index of the output that replaces it."""
        inputs = (name for name, kind in self.arguments.items() if kind in {Cache, State})
        outputs = (index for index, kind in enumerate(self.outputs) if kind in {Cache, State})
        return dict(zip(inputs, outputs, strict=False))

    @cached_property
    def kernels(self) -> dict[str | None, str]:
        """The names of its kernels, by the type of the `typed_by` input."""
        suffixes: Any = (
            _KERNEL_SUFFIXES[self.inputs[self.typed_by]] if self.typed_by else {None: ""}
        )
        return {dtype: self.op_type + suffix for dtype, suffix in suffixes.items()}

    @cached_property
    def weights(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.arguments.items() if kind is Weight)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        given = self.options | dict(zip(self.arguments, args, strict=False)) | dict(kwargs or {})
        return SimpleNamespace(**{name: given[name] for name in self.arguments})

    def empty_outputs(self, *args: Any, **kwargs: Any) -> Any:
        """For capture on the meta device."""
        call = self.bind(args, kwargs)
        first = next(getattr(call, n) for n, kind in self.arguments.items() if kind is not Indices)
        shapes = iter(self.shapes(call) if self.shapes else [first.shape])
        state = {index: getattr(call, name) for name, index in self.state.items()}
        outputs = [
            state[index].clone()
            if index in state
            else first.new_empty(next(shapes), dtype=torch.int64 if kind is Indices else None)
            for index, kind in enumerate(self.outputs)
        ]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


SCHEMAS: dict[str, Schema] = {}  # by the type of the op's ONNX node
BY_OVERLOAD: dict[Any, Schema] = {}  # by the Torch op that a capture holds


def scales_of(weight: str) -> str:
    return "scales" if weight == "weight" else f"{weight}_scales"


def define(**fields: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns an eager definition into an op that capture keeps whole. `fields` are the schema's."""

    def decorate(definition: Callable[..., Any]) -> Any:
        schema = Schema(definition, **fields)
        arguments = ", ".join(
            f"{_TORCH_TYPES.get(p.annotation, 'Tensor')} {p.name}"
            + ("" if p.default is p.empty else f"={p.default}")
            for p in signature(definition).parameters.values()
        )
        declaration = f"({arguments}) -> ({', '.join('Tensor' for _ in schema.outputs)})"
        op = torch.library.custom_op(
            f"edgellm::{schema.name}", definition, mutates_args=(), schema=declaration
        )
        op.register_fake(schema.empty_outputs)
        overload = getattr(torch.ops.edgellm, schema.name).default
        SCHEMAS[schema.op_type] = BY_OVERLOAD[overload] = schema
        return op

    return decorate
