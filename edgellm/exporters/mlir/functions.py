"""Tracing Torch functions into functions of the torch dialect, which call each other and loop.

Each form of a function is traced once, however many layers call it.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import FxImporter

from edgellm.exporters.mlir.glue import DECOMPOSITIONS

T = TypeVar("T")
_NAMESPACES = (f"edgellm_mlir_{index}" for index in count())
# Traced sizes are above it, so that a loop's row is in bounds and is taken for no constant.
_EXAMPLE_ROW = 2
_RANGE = re.compile(
    r"torch\.aten\.arange(?:\.start_step %int0\w*, %int\w+, %int(\d+)\w*,)? .* -> "
    r"!torch\.vtensor<\[(\d+)\],(\w+)>"
)
# torch-mlir lowers only the second of each pair.
_EQUIVALENTS = {
    torch.ops.aten.__and__.Tensor: torch.ops.aten.bitwise_and.Tensor,
    torch.ops.aten.__or__.Tensor: torch.ops.aten.bitwise_or.Tensor,
}


class Call(SimpleNamespace):
    """An op's arguments by their names in its schema, and what else its lowering needs."""


pytree.register_pytree_node(
    Call,
    lambda call: (list(vars(call).values()), tuple(vars(call))),
    lambda values, names: Call(**dict(zip(names, values, strict=True))),
)


class Functions:
    def __init__(self) -> None:
        self._sizes = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self._sizes)
        self._namespace = next(_NAMESPACES)
        self._library = torch.library.Library(self._namespace, "DEF")
        self._known: dict[Hashable, tuple[Any, Any]] = {}
        self._counts: Counter[str] = Counter()
        self._waiting: list[Callable[[], object]] = []
        self.context = ir.Context()
        torch_dialect.register_dialect(self.context)
        self._importer = FxImporter(context=self.context)
        self._loops: list[str] = []
        self._row = self.size("row", _EXAMPLE_ROW)

    def size(self, name: str, example: int) -> Any:
        """A size that is known only when the module runs."""
        symbol = self._sizes.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._sizes.create_symintnode(symbol, hint=example)

    def loop(self, body: Callable[..., T], carried: T, *arguments: Any) -> T:
        """`carried = body(row, carried, *arguments)`, for each row of the first carried tensor."""
        return self.call(body, carried, *arguments, loops=True)

    def trace(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Add a function that returns a list of tensors. Gives its type."""
        with self.mode, torch.no_grad():
            graph = make_fx(function, DECOMPOSITIONS, pre_dispatch=True)(*operands).graph
        for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
            graph.erase_node(node)
        graph.eliminate_dead_code()
        for node in graph.nodes:
            node.target = _EQUIVALENTS.get(node.target, node.target)
        imported = self._importer.import_stateless_graph(graph, func_name=name)
        return imported.type

    def text(self) -> str:
        """Every function so far, in the torch dialect."""
        while self._waiting:
            self._waiting.pop(0)()
        functions = (f.operation.get_asm(assume_verified=True) for f in self._importer.module.body)
        text = "\n".join([*functions, *self._loops])
        text = _RANGE.sub(_range, text)
        # The importer knows a call only as an unknown operator, which has the same syntax.
        return re.sub(rf'torch\.operator "torch\.{self._namespace}\.(\w+)"', r"func.call @\1", text)

    def call(self, function: Callable[..., Any], *arguments: Any, loops: bool = False) -> Any:
        """Its tensors become operands, and its other arguments become part of its form."""
        leaves, structure = pytree.tree_flatten(arguments)
        described = ((x.dtype, str(x.shape)) if isinstance(x, Tensor) else x for x in leaves)
        form = (function, structure, *described)
        if form not in self._known:
            with disable_proxy_modes_tracing():
                self._known[form] = self._declare(function, leaves, structure, loops)
        op, result_structure = self._known[form]
        results = op(*(leaf for leaf in leaves if isinstance(leaf, Tensor)))
        return result_structure.unflatten([results] if isinstance(results, Tensor) else results)

    def _declare(
        self, function: Callable[..., Any], leaves: list[Any], structure: Any, loops: bool
    ) -> tuple[Any, Any]:
        """An op that stands for this form in its caller's trace. The form is traced afterwards."""
        stem = function.__name__.strip("_")
        name = f"{stem}_{self._counts[stem]}"
        self._counts[stem] += 1
        operands = [_like(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        row = [self._row] if loops else []

        def apply(*given: Any) -> Any:
            tensors = iter(given[len(row) :])
            whole = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return function(*given[: len(row)], *structure.unflatten(whole))

        results, result_structure = pytree.tree_flatten(apply(*row, *operands))
        parameters = ", ".join(f"Tensor x{index}" for index in range(len(operands)))
        self._library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(results))})")
        torch.library.register_fake(
            f"{self._namespace}::{name}",
            lambda *_: tuple(map(_like, results)) if len(results) > 1 else _like(results[0]),
            lib=self._library,
        )

        def define() -> None:
            traced = f"{name}_row" if loops else name
            kind = self.trace(traced, lambda *x: pytree.tree_leaves(apply(*x)), [*row, *operands])
            if loops:
                self._loops.append(_loop(name, traced, [*map(str, kind.inputs)][1:], len(results)))

        self._waiting.append(define)
        return getattr(getattr(torch.ops, self._namespace), name).default, result_structure


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _range(match: re.Match[str]) -> str:
    """As a constant: IREE makes a kernel of a computed range, and cannot place it near a loop."""
    step, size, element = match.groups(default="1")
    values = f"dense<{[i * int(step) for i in range(int(size))]}> : tensor<{size}x{element}>"
    return f"torch.vtensor.literal({values}) : !torch.vtensor<[{size}],{element}>"


def _loop(name: str, body: str, types: list[str], carried: int) -> str:
    def listed(pattern: str, indices: range) -> str:
        return ", ".join(pattern.format(index, types[index]) for index in indices)

    first = range(carried)
    every = range(len(types))
    kept = listed("{1}", first)
    operands = ", ".join(f"%carried{i}" if i in first else f"%x{i}" for i in every)
    return f"""\
func.func @{name}({listed("%x{}: {}", every)}) -> ({kept}) {{
  %true = torch.constant.bool true
  %int0 = torch.constant.int 0
  %rows = torch.aten.size.int %x0, %int0 : {types[0]}, !torch.int -> !torch.int
  %last:{carried} = torch.prim.Loop %rows, %true, init({listed("%x{}", first)}) {{
  ^bb0(%row: !torch.int, {listed("%carried{}: {}", first)}):
    %next:{carried} = func.call @{body}(%row, {operands})
        : (!torch.int, {listed("{1}", every)}) -> ({kept})
    torch.prim.Loop.condition %true, iter({listed("%next#{}", first)} : {kept})
  }} : (!torch.int, !torch.bool, {kept}) -> ({kept})
  return {listed("%last#{}", first)} : {kept}
}}"""
