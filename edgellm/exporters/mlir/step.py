"""Running a capture again, on the bundle's weights and with each op as a call."""

from typing import Any

import torch
from torch import Tensor, fx

from edgellm.bundle.graphs import SEEN, STEP_INPUTS, residual_name, rows_input
from edgellm.errors import EdgellmError
from edgellm.exporters.capture import PARAMETER_PREFIX, Capture
from edgellm.exporters.mlir import attention, glue, matmuls, scans
from edgellm.exporters.mlir.functions import Call, Functions
from edgellm.ops.lowerings import Lowering, Lowerings
from edgellm.ops.schema import BY_OVERLOAD, Cache

# Each function takes a `Call`, and is plain Torch that torch-mlir can import.
MLIR = Lowerings(
    "MLIR",
    {
        "linear": Lowering(matmuls.linear, ["bias"]),
        "embedding": Lowering(matmuls.embedding),
        "experts": Lowering(matmuls.experts, ["limit"]),
        "store_kv": Lowering(attention.store_kv),
        "attention": Lowering(attention.attention, ["buckets", "query_bias"]),
        "full_attention": Lowering(attention.full_attention, ["buckets", "query_bias", "key_bias"]),
        "causal_conv": Lowering(scans.causal_conv, ["bias"]),
        "selective_scan": Lowering(scans.selective_scan, ["steps", "step_bias", "skip", "gate"]),
        "modal_scan": Lowering(scans.modal_scan),
    },
)
# torch-mlir imports these ops' eager definitions as they are.
_EAGER = ("rms_norm", "columns", "gate", "activation", "rotary", "tap")
MLIR.ops.update(dict.fromkeys(_EAGER, Lowering(options=None)))


def check_ops(captured: Capture) -> None:
    graph = captured.program.graph
    ours = ((BY_OVERLOAD[n.target], n) for n in graph.nodes if n.target in BY_OVERLOAD)
    MLIR.check((schema, schema.bind(node.args, node.kwargs)) for schema, node in ours)
    if any(getattr(n.target, "overloadpacket", None) is torch.ops.aten.sort for n in graph.nodes):
        raise EdgellmError(
            "This model sorts its tokens, which our MLIR cannot. Leave out --format."
        )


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
    """`wrapping` names the caches that are ring buffers."""

    def __init__(
        self, captured: Capture, functions: Functions, tables: tuple[str, ...], wrapping: set[str]
    ) -> None:
        super().__init__(captured.program.graph_module)
        self._captured = captured
        self._functions = functions
        self._ring_buffers = wrapping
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
        if not (function := MLIR.ops[schema.name].function):
            return self._functions.call(schema.definition, *vars(call).values())
        call = Call(functions=self._functions, **vars(call))
        vars(call).pop("slots", None)  # a run takes one sequence
        if Cache in schema.arguments.values():
            call.seen = self._given[SEEN]
            call.wraps = any(x is self._given[n] for x in arguments for n in self._ring_buffers)
        return self._functions.call(function, call)
