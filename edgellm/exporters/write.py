"""Writing a model as a bundle."""

import json
from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx_ir as ir

from edgellm.bundle.folder import digest_file, open_bundle, write_manifest
from edgellm.bundle.manifest import (
    BITS,
    CONFIG,
    GRAPH,
    KV_DTYPES,
    STEP_TOKENS,
    WEIGHTS,
    KvPrecision,
    KvState,
    Manifest,
    Method,
    Precision,
)
from edgellm.bundle.staging import staged
from edgellm.exporters.capture import capture
from edgellm.exporters.onnx.graph import MIN_ONNXRUNTIME, step_graph
from edgellm.exporters.self_check import Check, self_check
from edgellm.models.original import Original
from edgellm.models.weights import matrices
from edgellm.progress import progress
from edgellm.quant.weights_file import plan_tensors, write_weights


@dataclass(frozen=True)
class Exported:
    """What an export made. It can be used as the bundle's path."""

    path: str
    precision: Precision
    kv_cache: KvPrecision | None  # None for a model without attention
    weight_bytes: int
    parameters: dict[str, int]  # how many are in each format
    left_in_float: tuple[str, ...]  # the tensors of an integer bundle that are not quantized
    towers_left_out: tuple[str, ...]
    self_check: Check

    def __fspath__(self) -> str:
        return self.path


def write_bundle(
    original: Original, output: Path, precision: Precision, method: Method, kv_cache: KvPrecision
) -> Exported:
    model = original.model
    plan = plan_tensors(model, precision)
    state = model.state_specs(KV_DTYPES[kv_cache])
    host_tables = tuple(name for name, module in matrices(model).items() if module.on_host)
    with staged(output) as folder:
        write_weights(folder / WEIGHTS, model, original.weights, plan)
        with progress("Building the graph", 2, "stage") as bar:
            program = capture(model, state)
            bar.update()
            graph = step_graph(program, state, plan, host_tables)
        (folder / GRAPH).write_bytes(ir.to_proto(graph).SerializeToString())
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
            step_tokens=STEP_TOKENS,
            mixed_steps=True,
            generation=original.text.generation,
            special_tokens=original.text.special_tokens,
            ops=tuple(function.name for function in graph.functions.values()),
            state=state,
            host_tables=host_tables,
            tensors=plan,
            files={path.name: digest_file(path) for path in sorted(folder.iterdir())},
        )
        write_manifest(folder, manifest)
        check = self_check(open_bundle(folder), model)

    parameters: Counter[str] = Counter()
    for stored in plan.values():
        parameters[stored.format] += prod(stored.shape)
    floats = tuple(name for name, t in plan.items() if precision in BITS and t.format not in BITS)
    return Exported(
        path=str(output),
        precision=precision,
        kv_cache=kv_cache if any(isinstance(spec, KvState) for spec in state) else None,
        weight_bytes=manifest.files[WEIGHTS].size,
        parameters=dict(parameters),
        left_in_float=floats,
        towers_left_out=original.towers_left_out,
        self_check=check,
    )
