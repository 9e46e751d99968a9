"""Running a capture again, on the bundle's weights and with each op as a call."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor, fx

from edgellm.bundle.graphs import SEEN, STEP_INPUTS, residual_name, rows_input
from edgellm.exporters.capture import PARAMETER_PREFIX, Capture
from edgellm.exporters.mlir import attention, glue, matmuls, scans
from edgellm.exporters.mlir.functions import Functions
from edgellm.ops.lowerings import Lowering, Lowerings
from edgellm.ops.schema import BY_OVERLOAD, SCHEMAS

# Plain Torch that torch-mlir can import. Each takes the op's arguments that it names.
_FUNCTIONS: list[Callable[..., Any]] = [
    *(matmuls.linear, matmuls.embedding, matmuls.experts),
    *(attention.store_kv, attention.attention, attention.full_attention),
    *(scans.causal_conv, scans.selective_scan, scans.modal_scan),
    *(SCHEMAS[op].definition for op in ("RmsNorm", "Columns", "Gate", "Activation", "Rotary")),
]
MLIR = Lowerings("MLIR", {f.__name__: Lowering(f, signature(f).parameters) for f in _FUNCTIONS})


def check_ops(captured: Capture) -> None:
    nodes = ((BY_OVERLOAD.get(node.target), node) for node in captured.program.graph.nodes)
    MLIR.check((s, s.bind(node.args, node.kwargs)) for s, node in nodes if s and s.name != "tap")


def placeholders(captured: Capture) -> dict[str, fx.Node]:
    """The weights by their names in the manifest, and the inputs by theirs."""
    specs, inputs = captured.program.graph_signature.input_specs, iter(captured.inputs)
    names = (s.target.removeprefix(PARAMETER_PREFIX) if s.target else next(inputs) for s in specs)
    return dict(zip(names, captured.program.graph.find_nodes(op="placeholder"), strict=True))


def host_lookups(captured: Capture, tables: tuple[str, ...]) -> dict[fx.Node, str]:
    """The lookups whose rows the runtime supplies, and the name of the input for each."""
    given = placeholders(captured)
    keys = {node: name for name, node in given.items() if name in STEP_INPUTS}
    return {
        lookup: rows_input(table, keys[lookup.all_input_nodes[0]])
        for table in tables
        if table in given
        for lookup in given[table].users
    }


class Replay(fx.Interpreter):
    """`rings` names the caches that are ring buffers."""

    def __init__(
        self, captured: Capture, functions: Functions, tables: tuple[str, ...], rings: set[str]
    ) -> None:
        super().__init__(captured.program.graph_module)
        self._captured = captured
        self._functions = functions
        self._ring_buffers = rings
        self._lookups = host_lookups(captured, tables)
        self.outputs: dict[str, Tensor] = {}

    def __call__(self, given: dict[str, Any]) -> list[Tensor]:
        """The capture's outputs, and then the residual stream between its layers."""
        self._given = given
        self._taps: dict[str, Tensor] = {}
        results = self.run(*map(given.get, placeholders(self._captured)))
        self.outputs = dict(zip(self._captured.outputs, results, strict=True)) | self._taps
        return list(self.outputs.values())

    def run_node(self, n: fx.Node) -> Any:
        if n in self._lookups:
            return self._given[self._lookups[n]]
        if n.target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if n.target not in glue.REPLACEMENTS and n.target not in BY_OVERLOAD:
            return super().run_node(n)
        arguments, keywords = self.fetch_args_kwargs_from_env(n)
        if n.target in glue.REPLACEMENTS:
            return self._functions.call(glue.REPLACEMENTS[n.target], *arguments)
        schema = BY_OVERLOAD[n.target]
        call = schema.bind(arguments, keywords)
        if schema.name == "tap":
            return self._taps.setdefault(residual_name(call.index), call.x)
        known = vars(call) | {"functions": self._functions, "seen": self._given.get(SEEN)}
        known["wraps"] = any(known.get("keys") is self._given[name] for name in self._ring_buffers)
        function = MLIR.ops[schema.name].function
        return self._functions.call(function, *(known[k] for k in signature(function).parameters))
