"""Everything in a bundle but its weights, for any choice of formats."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from edgellm.bundle.folder import manifest_bytes
from edgellm.bundle.manifest import (
    BITS,
    CONFIG,
    GRAPH,
    KV_DTYPES,
    MANIFEST,
    MLIR,
    MODULE,
    PARAMETERS,
    WEIGHTS,
    Compiled,
    FileDigest,
    Manifest,
    StateSpec,
    StoredTensor,
)
from edgellm.checkpoints.source import SourceModel
from edgellm.devices.architectures import architecture_of
from edgellm.errors import EdgellmError
from edgellm.exporters.capture import capture
from edgellm.exporters.onnx.gpu.lower import lower_for_gpu
from edgellm.exporters.onnx.graph import lowered, translated_step
from edgellm.exporters.onnx.passes.empty_steps import runs_without_logits
from edgellm.exporters.onnx.passes.fuse import fuse
from edgellm.exporters.onnx.passes.invariance import make_batch_invariant
from edgellm.exporters.optimum.folder import check_fits_optimum, optimum_files
from edgellm.exporters.optimum.graph import lower_for_optimum
from edgellm.exporters.ranges import fp16_matmuls
from edgellm.exporters.recipe import Recipe
from edgellm.exporters.residency import residency
from edgellm.models.reference.model_stats import model_stats
from edgellm.models.weights import matrices
from edgellm.progress import progress
from edgellm.quant.layouts import stock_experts
from edgellm.quant.weights_file import file_bytes
from edgellm.runtime.backends.iree.compiler import compile_module, compiler_version

_ONLY_FOR_THE_CPU = {"sparse_attention", "projected_attention", "running_max"}


def step_graphs(source_model: SourceModel, state: tuple[StateSpec, ...]) -> dict[str, ir.Model]:
    with progress("Building the graph", 2, "stage") as bar:
        captures = capture(source_model.model, state)
        bar.update()
        return {name: translated_step(captured) for name, captured in captures.items()}


@dataclass(frozen=True)
class _Graphs:
    files: dict[str, bytes]
    host_tables: tuple[str, ...]
    ops: tuple[str, ...] = ()
    coarse: bool = False
    optional_logits: bool = False
    compiled: Compiled | None = None


class Contents:
    def __init__(self, source_model: SourceModel, recipe: Recipe) -> None:
        self._source_model, self._recipe = source_model, recipe
        self._state = source_model.model.state_specs(KV_DTYPES[recipe.kv_cache])
        self._stats = model_stats(source_model.model, self._state)
        if recipe.provider != "cpu" and (own := sorted(self._stats.ops & _ONLY_FOR_THE_CPU)):
            raise EdgellmError(
                f"This model needs {' and '.join(own)}, which edgellm has only for ONNX Runtime on "
                "a CPU. Leave out --format, and any --device with a GPU."
            )
        if recipe.format == "mlir" and self._stats.sorts:
            raise EdgellmError(
                "This model sorts its tokens, which our MLIR cannot. Leave out --format."
            )
        if recipe.format == "optimum":
            check_fits_optimum(source_model, self._stats)
        if recipe.format == "mlir":
            self._captures = capture(source_model.model, self._state)
        else:
            self._steps = step_graphs(source_model, self._state)
        self._narrow = fp16_matmuls(source_model) if recipe.activations == "fp16" else ()
        self.weights_file = PARAMETERS if recipe.format == "mlir" else WEIGHTS

    def _for_onnxruntime(self, plan: dict[str, StoredTensor]) -> _Graphs:
        model, provider = self._source_model.model, self._recipe.device.provider
        on_gpu = provider != "cpu"
        # A GPU looks nothing up: no table then takes its memory, or meets a limit on size.
        looked_up = {id(table) for table in self._stats.lookups if on_gpu}
        own = matrices(model).items()
        host_tables = tuple(name for name, m in own if m.on_host or id(m.weight) in looked_up)
        stock = stock_experts(model, {name: t.format for name, t in plan.items()}, provider)
        for_gpu = partial(
            lower_for_gpu, provider=provider, narrow=self._narrow, stock_experts=stock
        )
        # An encoder is bound by arithmetic, where a decoder waits for memory. A masked LM predicts
        # tokens as a decoder does, and 8-bit activations would multiply its KL by three to seven.
        coarse = bool(self._source_model.text.encoding) and model.task != "fill-mask" and not on_gpu

        def for_cpu(graph: ir.Graph) -> None:
            fuse(graph, coarse=coarse, quantized=self._recipe.precision in BITS)
            if not model.whole_feeds:
                make_batch_invariant(graph)

        lower = for_gpu if on_gpu else for_cpu
        graphs = {n: lowered(step, plan, host_tables, lower) for n, step in self._steps.items()}
        ops = (function.name for g in graphs.values() for function in g.functions.values())
        files = {name: ir.to_proto(graph).SerializeToString() for name, graph in graphs.items()}
        optional_logits = not on_gpu and runs_without_logits(graphs[GRAPH].graph)
        return _Graphs(files, host_tables, tuple(dict.fromkeys(ops)), coarse, optional_logits)

    def _for_iree(self, plan: dict[str, StoredTensor]) -> _Graphs:
        from edgellm.exporters.mlir.module import build_module  # it needs the `mlir` extra

        dialect, architecture = self._recipe.dialect, architecture_of(self._recipe.device)
        host_tables = tuple(
            name for name, m in matrices(self._source_model.model).items() if m.on_host
        )
        with progress("Building the module", 1, "module"):
            text, entries = build_module(self._captures, self._state, plan, host_tables, dialect)
        files = {MLIR: text.encode(), MODULE: compile_module(text.encode(), architecture)}
        compiled = Compiled(dialect, architecture, compiler_version(), entries)
        return _Graphs(files, host_tables, compiled=compiled)

    def files(self, plan: dict[str, StoredTensor], weights: FileDigest) -> dict[str, bytes]:
        source_model, recipe, model = self._source_model, self._recipe, self._source_model.model
        config = {CONFIG: json.dumps(source_model.config, indent=1).encode()}
        if recipe.format == "optimum":
            batched = partial(
                lower_for_optimum, task=model.task, encoding=source_model.text.encoding
            )
            graph = ir.to_proto(lowered(self._steps[GRAPH], plan, (), batched))
            return config | optimum_files(source_model) | {GRAPH: graph.SerializeToString()}

        graphs = self._for_iree(plan) if recipe.format == "mlir" else self._for_onnxruntime(plan)
        provider, memory = recipe.device.provider, residency(model, self._stats, plan)
        files = config | source_model.text.files | graphs.files
        digests = {n: FileDigest(len(b), hashlib.sha256(b).hexdigest()) for n, b in files.items()}
        manifest = Manifest(
            source=source_model.source,
            task=model.task,
            precision=recipe.precision,
            method=recipe.method if recipe.precision in BITS else None,
            device=recipe.device.name,
            provider=provider,
            activations=recipe.activations,
            fp16_products=self._narrow,
            coarse_activations=graphs.coarse,
            required_bytes=memory.resident if provider != "cpu" else memory.per_token,
            min_onnxruntime=None if graphs.compiled else recipe.device.oldest_onnxruntime,
            compiled=graphs.compiled,
            vocab_size=model.vocab_size,
            context=model.context,
            step_tokens=model.step_tokens,
            mixed_steps=(recipe.provider == "cpu" and not model.whole_feeds) or not self._state,
            optional_logits=graphs.optional_logits,
            whole_feeds=model.whole_feeds,
            scratch_per_token=self._stats.scratch_per_token if model.whole_feeds else 0,
            generation=source_model.text.generation,
            encoding=source_model.text.encoding,
            special_tokens=source_model.text.special_tokens,
            ops=graphs.ops,
            state=self._state,
            host_tables=graphs.host_tables,
            tensors=plan,
            files=dict(sorted((digests | {self.weights_file: weights}).items())),
        )
        return files | {MANIFEST: manifest_bytes(manifest)}

    def folder_bytes(self, plan: dict[str, StoredTensor]) -> int:
        weights = FileDigest(file_bytes(plan), hashlib.sha256().hexdigest())
        return weights.size + sum(map(len, self.files(plan, weights).values()))
