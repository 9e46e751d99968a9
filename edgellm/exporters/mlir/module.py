"""A bundle's whole module: its parameters, its entry points and the functions behind them."""

from collections.abc import Callable
from textwrap import indent
from typing import Any

import torch
from torch import Tensor
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from edgellm.bundle.graphs import DECODE, ENCODE, SEEN, STEP
from edgellm.bundle.manifest import ENCODER, Dialect, EntryPoint, StoredTensor
from edgellm.bundle.state import KvState, StateSpec
from edgellm.errors import EdgellmError, summary
from edgellm.exporters.capture import Capture
from edgellm.exporters.mlir.entries import Entry, entry_point, parameter_lines
from edgellm.exporters.mlir.functions import Functions
from edgellm.exporters.mlir.matmuls import Packed
from edgellm.exporters.mlir.parameters import parameters_of
from edgellm.exporters.mlir.step import Replay, host_lookups, placeholders

# torch-mlir's own pipeline without its inlining, which would write out every layer.
_TO_LINALG = """builtin.module(
    func.func(canonicalize, torch-recompose-complex-ops, torch-decompose-complex-ops, canonicalize,
              torch-decompose-complex-ops, canonicalize, torch-scalarize-shapes),
    torch-backend-to-linalg-on-tensors-backend-pipeline)"""
_PASSES = {"linalg": _TO_LINALG, "torch": "builtin.module(canonicalize, cse)"}
_INPUT_TYPES = {torch.int64: torch.int32}  # Vulkan has no wider integers
_REFUSES_CALLS = ",torch-verify-linalg-on-tensors-backend-contract"


def build_module(
    captures: dict[str, Capture],
    state: tuple[StateSpec, ...],
    plan: dict[str, StoredTensor],
    host_tables: tuple[str, ...],
    dialect: Dialect,
) -> tuple[str, dict[str, EntryPoint]]:
    functions = Functions()
    entries = []
    for file, captured in captures.items():
        names = [ENCODE] if file == ENCODER or not state else [STEP, DECODE]
        entries += [_trace(name, captured, functions, state, plan, host_tables) for name in names]
    text = _in_dialect(functions, dialect)
    aliases, _, bodies = text.partition("module {\n")
    head = [*parameter_lines(entries), *(entry_point(entry, dialect) for entry in entries)]
    whole = "\n".join([f"{aliases}module {{", indent("\n".join(head), "  "), bodies])
    return whole, {e.name: EntryPoint(tuple(e.inputs), tuple(e.results(dialect))) for e in entries}


def _trace(
    name: str,
    captured: Capture,
    functions: Functions,
    state: tuple[StateSpec, ...],
    plan: dict[str, StoredTensor],
    host_tables: tuple[str, ...],
) -> Entry:
    used = {key: node for key, node in placeholders(captured).items() if node.users}
    weights = {key: plan[key] for key in used if key in plan and key not in host_tables}
    examples = {key: node.meta["val"] for key, node in used.items() if key not in plan}
    examples |= {key: n.meta["val"] for n, key in host_lookups(captured, host_tables).items()}
    examples.pop("slots", None)  # a run takes one sequence
    stored = {key: parameters_of(key, tensor) for key, tensor in weights.items()}
    parts = [part for tensor in stored.values() for part in tensor]
    specs = {spec.name: spec for spec in state if spec.name in examples}
    resized = _resizer(functions, name, captured, specs)
    with functions.mode, torch.device("meta"):
        inputs = {
            key: torch.empty([*map(resized, x.shape)], dtype=_INPUT_TYPES.get(x.dtype, x.dtype))
            for key, x in examples.items()
        }
        if any(isinstance(spec, KvState) for spec in specs.values()):
            inputs[SEEN] = torch.empty(functions.size(f"{name}_seen", 6), dtype=torch.int32)
        parameters = {p.name: torch.empty(p.shape, dtype=getattr(torch, p.dtype)) for p in parts}
    ring_buffers = {key for key, spec in specs.items() if isinstance(spec, KvState) and spec.window}
    replay = Replay(captured, functions, host_tables, ring_buffers)

    def run(*operands: Tensor) -> list[Tensor]:
        given: dict[str, Any] = dict(zip([*inputs, *parameters], operands, strict=True))
        given |= {key: given[key].long() for key, x in inputs.items() if x.dtype == torch.int32}
        for key, (first, *scales) in stored.items():
            if scales:
                given[key] = Packed(given[first.name], given[scales[0].name], *weights[key].shape)
        if "positions" in given:
            given["slots"] = torch.zeros_like(given["positions"])
        return replay(given)

    functions.trace(f"{name}_body", run, [*inputs.values(), *parameters.values()])
    return Entry(name, inputs, parameters, replay.outputs)


def _resizer(
    functions: Functions, entry: str, captured: Capture, specs: dict[str, StateSpec]
) -> Callable[[Any], Any]:
    """From a size in the capture to that size in an entry point."""
    given = placeholders(captured)
    ones = [*specs, *(["ids", "wanted"] if entry == DECODE else [])]
    sizes: dict[str, Any] = {str(given[name].meta["val"].shape[0]): 1 for name in ones}

    def resized(size: Any) -> Any:
        if not isinstance(size, int) and str(size) not in sizes:
            sizes[str(size)] = functions.size(f"{entry}_{size}", size.node.hint)
        return size if isinstance(size, int) else sizes[str(size)]

    return resized


def _in_dialect(functions: Functions, dialect: Dialect) -> str:
    with functions.context:
        module = ir.Module.parse(f"module {{\n{functions.text()}\n}}")
        for function in module.body:
            # Torch has checked that sizes agree, so no run needs to.
            function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        try:
            passes = str(PassManager.parse(_PASSES[dialect])).replace(_REFUSES_CALLS, "")
            PassManager.parse(passes).run(module.operation)
        except ir.MLIRError as error:
            raise EdgellmError(
                f"torch-mlir cannot lower this model: {summary(error)}. Export it to ONNX."
            ) from error
        for function in module.body:
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        return str(module)
