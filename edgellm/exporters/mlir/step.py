"""Running a capture again, on the bundle's weights and with each op as a call."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor, fx

from edgellm.bundle.manifest import SEEN, STEP_INPUTS, residual_name, rows_input
from edgellm.exporters.capture import PARAMETER_PREFIX, Capture
from edgellm.exporters.mlir import attention, glue, matmuls, scans
from edgellm.exporters.mlir.functions import Functions
from edgellm.ops.registry import DEFINITIONS

# The other ops' own definitions serve. These name their arguments as the ops do.
_LOWERINGS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        matmuls.linear,
        matmuls.embedding,
        matmuls.experts,
        attention.store_kv,
        attention.attention,
        attention.full_attention,
        scans.causal_conv,
        scans.selective_scan,
        scans.modal_scan,
    )
}


def placeholders(captured: Capture) -> dict[str, fx.Node]:
    """The weights by their names in the manifest, and the inputs by theirs."""
    specs, inputs = captured.program.graph_signature.input_specs, iter(captured.inputs)
    names = (s.target.removeprefix(PARAMETER_PREFIX) if s.target else next(inputs) for s in specs)
    return dict(zip(names, captured.program.graph.find_nodes(op="placeholder"), strict=True))


def host_lookups(captured: Capture, tables: tuple[str, ...]) -> dict[fx.Node, str]:
    """The lookups whose rows the runtime feeds, and the name of the input for each."""
    given = placeholders(captured)
    keys = {node: name for name, node in given.items() if name in STEP_INPUTS}
    return {
        lookup: rows_input(table, keys[lookup.all_input_nodes[0]])
        for table in tables
        if table in given
        for lookup in given[table].users
    }


class Replay(fx.Interpreter):
    """`rings` names the caches that have a window."""

    def __init__(
        self, captured: Capture, functions: Functions, tables: tuple[str, ...], rings: set[str]
    ) -> None:
        super().__init__(captured.program.graph_module)
        self._captured, self._functions, self._rings = captured, functions, rings
        self._lookups = host_lookups(captured, tables)
        self.outputs: dict[str, Tensor] = {}

    def __call__(self, given: dict[str, Any]) -> list[Tensor]:
        """The capture's outputs, and then the residual stream between its layers."""
        self._given, self._taps = given, dict[str, Tensor]()
        results = self.run(*map(given.get, placeholders(self._captured)))
        self.outputs = dict(zip(self._captured.outputs, results, strict=True)) | self._taps
        return list(self.outputs.values())

    def run_node(self, n: fx.Node) -> Any:
        if n in self._lookups:
            return self._given[self._lookups[n]]
        if n.target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if n.target in glue.REPLACEMENTS:
            return self._functions.call(
                glue.REPLACEMENTS[n.target], *self.fetch_args_kwargs_from_env(n)[0]
            )
        if n.target not in DEFINITIONS:
            return super().run_node(n)
        definition = DEFINITIONS[n.target]
        arguments, keywords = self.fetch_args_kwargs_from_env(n)
        bound = signature(definition).bind(*arguments, **keywords)
        bound.apply_defaults()
        if definition.__name__ == "tap":
            return self._taps.setdefault(residual_name(arguments[1]), arguments[0])
        lowering = _LOWERINGS.get(definition.__name__, definition)
        known = bound.arguments | {"functions": self._functions, "seen": self._given.get(SEEN)}
        known["ring"] = any(known.get("keys") is self._given.get(name, 0) for name in self._rings)
        return self._functions.call(
            lowering, *map(known.__getitem__, signature(lowering).parameters)
        )
