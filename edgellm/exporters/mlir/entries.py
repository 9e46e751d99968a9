"""The text of a module's entry points, which load the parameters and update state in place."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from textwrap import indent

import torch
from torch import Tensor

from edgellm.bundle.manifest import PARAMETER_SCOPE, Dialect

_ELEMENTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.int32: "i32",
    torch.int8: "i8",
}


@dataclass(frozen=True)
class Entry:
    """The function `NAME_body` takes its inputs and parameters, and gives its outputs."""

    name: str
    inputs: dict[str, Tensor]
    parameters: dict[str, Tensor]
    outputs: dict[str, Tensor]

    @property
    def state(self) -> list[str]:
        return [name for name in self.inputs if f"{name}.next" in self.outputs]

    def results(self, dialect: Dialect) -> dict[str, Tensor]:
        """The torch dialect overwrites an argument, where linalg ties a result to it."""
        overwritten = {f"{name}.next" for name in self.state if dialect == "torch"}
        return {name: x for name, x in self.outputs.items() if name not in overwritten}


def parameter_lines(entries: Iterable[Entry]) -> list[str]:
    parameters = {name: x for entry in entries for name, x in entry.parameters.items()}
    return [
        f'util.global private @"{name}" = '
        f'#flow.parameter.named<"{PARAMETER_SCOPE}"::"{name}"> : {_builtin(x)}'
        for name, x in parameters.items()
    ]


def entry_point(entry: Entry, dialect: Dialect) -> str:
    kind, (arguments, before, after) = (
        (_value, _for_torch(entry)) if dialect == "torch" else (_builtin, _for_linalg(entry))
    )
    operands, results = entry.inputs | entry.parameters, entry.results(dialect)
    call = (
        f"{_names(entry.outputs)} = func.call @{entry.name}_body({_names(operands)}) : "
        f"({_types(operands, kind)}) -> ({_types(entry.outputs, kind)})"
    )
    lines = [*before, call, *after, f"return {_names(results)} : {_types(results, kind)}"]
    head = f"func.func @{entry.name}({', '.join(arguments)}) -> ({_types(results, kind)}) {{"
    return "\n".join([head, indent("\n".join(lines), "  "), "}"])


def _for_linalg(entry: Entry) -> tuple[list[str], list[str], list[str]]:
    """The arguments, and the lines before and after the call."""
    ties = {
        name: f" {{iree.abi.output = {[*entry.outputs].index(f'{name}.next')} : index}}"
        for name in entry.state
    }
    arguments = [f"%{name}: {_builtin(x)}{ties.get(name, '')}" for name, x in entry.inputs.items()]
    return arguments, [_load(name, name, x) for name, x in entry.parameters.items()], []


def _for_torch(entry: Entry) -> tuple[list[str], list[str], list[str]]:
    arguments, before, after = [], [], []
    for name, x in entry.inputs.items():
        value, mutable = _value(x), _value(x).replace("vtensor", "tensor")
        if name not in entry.state:
            arguments.append(f"%{name}: {value}")
            continue
        arguments.append(f"%{name}.buffer: {mutable}")
        before.append(f"%{name} = torch.copy.to_vtensor %{name}.buffer : {value}")
        after.append(
            f"torch.overwrite.tensor.contents %{name}.next overwrites %{name}.buffer : "
            f"{value}, {mutable}"
        )
    for name, x in entry.parameters.items():
        before += [
            _load(f"{name}.loaded", name, x),
            f"%{name} = torch_c.from_builtin_tensor %{name}.loaded : {_builtin(x)} -> {_value(x)}",
        ]
    return arguments, before, after


def _load(result: str, name: str, x: Tensor) -> str:
    return f'%{result} = util.global.load immutable @"{name}" : {_builtin(x)}'


def _names(tensors: Iterable[str]) -> str:
    return ", ".join(f"%{name}" for name in tensors)


def _types(tensors: Mapping[str, Tensor], kind: Callable[[Tensor], str]) -> str:
    return ", ".join(map(kind, tensors.values()))


def _sizes(x: Tensor) -> list[str]:
    return [str(size) if isinstance(size, int) else "?" for size in x.shape]


def _builtin(x: Tensor) -> str:
    return f"tensor<{'x'.join([*_sizes(x), _ELEMENTS[x.dtype]])}>"


def _value(x: Tensor) -> str:
    return f"!torch.vtensor<[{','.join(_sizes(x))}],{_ELEMENTS[x.dtype].replace('i', 'si')}>"
