"""Writing a model as a bundle."""

import json
from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx_ir as ir

from edgellm.bundle.folder import digest_file, open_bundle, write_manifest
from edgellm.bundle.manifest import (
    CONFIG,
    GRAPH,
    WEIGHTS,
    KvState,
    Manifest,
    Method,
    Precision,
    StoredTensor,
)
from edgellm.bundle.staging import staged
from edgellm.exporters.capture import capture
from edgellm.exporters.onnx.graph import MIN_ONNXRUNTIME, step_graph
from edgellm.exporters.self_check import Check, self_check
from edgellm.models.original import Original
from edgellm.progress import progress
from edgellm.quant.blocks import BITS
from edgellm.quant.weights_file import plan_tensors, write_weights

_STEP_TOKENS = 256


@dataclass(frozen=True)
class Exported:
    """What an export made. It can be used as the bundle's path."""

    path: str
    precision: Precision
    weight_bytes: int
    parameters: dict[str, int]  # how many are in each format
    left_in_float: tuple[str, ...]  # the tensors of an integer bundle that are not quantized
    self_check: Check

    def __fspath__(self) -> str:
        return self.path


def write_bundle(
    original: Original, output: Path, precision: Precision, method: Method
) -> Exported:
    model = original.model
    plan = plan_tensors(model, precision)
    state = model.state_specs("float32" if precision == "fp32" else "float16")
    with staged(output) as folder:
        write_weights(folder / WEIGHTS, model, original.weights, plan)
        ops = _write_graph(folder / GRAPH, original, state, plan)
        for name, text in {
            CONFIG: json.dumps(original.config, indent=1),
            **original.text.files,
        }.items():
            (folder / name).write_bytes(text.encode())
        manifest = Manifest(
            source=original.source,
            precision=precision,
            method=method if precision in BITS else None,
            min_onnxruntime=MIN_ONNXRUNTIME,
            vocab_size=model.vocab_size,
            context=model.context,
            step_tokens=_STEP_TOKENS,
            mixed_steps=True,
            generation=original.text.generation,
            special_tokens=original.text.special_tokens,
            ops=ops,
            state=state,
            tensors=plan,
            files={path.name: digest_file(path) for path in sorted(folder.iterdir())},
        )
        write_manifest(folder, manifest)
        check = self_check(open_bundle(folder), model)

    parameters: Counter[str] = Counter()
    for stored in plan.values():
        parameters[stored.format] += prod(stored.shape)
    floats = tuple(name for name, t in plan.items() if precision in BITS and t.format not in BITS)
    size = manifest.files[WEIGHTS].size
    return Exported(str(output), precision, size, dict(parameters), floats, check)


def _write_graph(
    path: Path, original: Original, state: tuple[KvState, ...], plan: dict[str, StoredTensor]
) -> tuple[str, ...]:
    """Returns the names of the graph's `ai.edgellm` ops."""
    with progress("Building the graph", 2, "stage") as bar:
        program = capture(original.model, state)
        bar.update()
        graph = step_graph(program, state, plan)
    path.write_bytes(ir.to_proto(graph).SerializeToString())
    return tuple(function.name for function in graph.functions.values())
