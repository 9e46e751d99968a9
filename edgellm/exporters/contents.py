"""What every target builds its folder from, and the files that all bundles share."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from edgellm.bundle.folder import manifest_bytes
from edgellm.bundle.manifest import CONFIG, GRAPH, MANIFEST, Compiled, FileDigest, Manifest
from edgellm.bundle.state import KV_DTYPES, StateSpec
from edgellm.checkpoints.source import SourceModel
from edgellm.exporters.capture import Capture, capture, input_kinds
from edgellm.exporters.onnx.graph import lowered, translated_step
from edgellm.exporters.onnx.passes.empty_steps import runs_without_logits
from edgellm.exporters.ranges import fp16_matmuls
from edgellm.exporters.recipe import Recipe
from edgellm.exporters.residency import residency
from edgellm.models.reference.model_stats import model_stats
from edgellm.models.weights import matrices
from edgellm.progress import progress
from edgellm.quant.weights_file import Plan


def step_graphs(source_model: SourceModel, state: tuple[StateSpec, ...]) -> dict[str, ir.Model]:
    with progress("Building the graph", 2, "stage") as bar:
        captures = capture(source_model.model, state)
        bar.update()
        return {name: translated_step(captured) for name, captured in captures.items()}


@dataclass(frozen=True)
class Graphs:
    """A target's part of a bundle: its graph files, and its fields of the manifest."""

    files: dict[str, bytes]
    inputs: Mapping[str, Iterable[str]]
    host_tables: tuple[str, ...]
    ops: tuple[str, ...] = ()
    optional_logits: bool = False
    coarse_activations: bool = False
    mixed_steps: bool = False
    compiled: Compiled | None = None


class Contents:
    """None of it depends on the weights' formats, so a budget can try several plans."""

    def __init__(self, source_model: SourceModel, recipe: Recipe) -> None:
        model = source_model.model
        self.source_model = source_model
        self._recipe = recipe
        self.state = model.state_specs(KV_DTYPES[recipe.kv_cache])
        self.stats = model_stats(model, self.state)
        self.host_tables = tuple(name for name, m in matrices(model).items() if m.on_host)
        self.config = {CONFIG: json.dumps(source_model.config, indent=1).encode()}

    @cached_property
    def captures(self) -> dict[str, Capture]:
        return capture(self.source_model.model, self.state)

    @cached_property
    def steps(self) -> dict[str, ir.Model]:
        return step_graphs(self.source_model, self.state)

    @cached_property
    def fp16_matmuls(self) -> tuple[str, ...]:
        return fp16_matmuls(self.source_model) if self._recipe.activations == "fp16" else ()

    def onnx_graphs(
        self, plan: Plan, host_tables: tuple[str, ...], lower: Callable[[ir.Graph], None]
    ) -> Graphs:
        """`lower` rewrites each graph for the target."""
        models = {name: lowered(x, plan, host_tables, lower) for name, x in self.steps.items()}
        files = {name: ir.to_proto(model).SerializeToString() for name, model in models.items()}
        inputs = {name: [str(x.name) for x in model.graph.inputs] for name, model in models.items()}
        ops = (function.name for model in models.values() for function in model.functions.values())
        optional_logits = runs_without_logits(models[GRAPH].graph)
        return Graphs(files, inputs, host_tables, tuple(dict.fromkeys(ops)), optional_logits)

    def bundle_files(
        self, graphs: Graphs, plan: Plan, weights: dict[str, FileDigest]
    ) -> dict[str, bytes]:
        recipe = self._recipe
        model = self.source_model.model
        text = self.source_model.text
        memory = residency(model, self.stats, plan)
        files = self.config | text.files | graphs.files
        digests = {n: FileDigest(len(b), hashlib.sha256(b).hexdigest()) for n, b in files.items()}
        manifest = Manifest(
            source=self.source_model.source,
            task=model.task,
            precision=recipe.precision,
            method=recipe.method if recipe.quantized else None,
            device=recipe.device.name,
            provider=recipe.device.provider,
            activations=recipe.activations,
            fp16_products=self.fp16_matmuls,
            # A CPU maps the weights, so the experts that a token skips can stay on disk.
            required_bytes=memory.resident if recipe.device.has_gpu else memory.per_token,
            vocab_size=model.vocab_size,
            context=model.context,
            step_tokens=model.step_tokens,
            whole_feeds=model.chunk_dependent,
            scratch_per_token=self.stats.scratch_per_token if model.chunk_dependent else 0,
            generation=text.generation,
            encoding=text.encoding,
            special_tokens=text.special_tokens,
            state=self.state,
            reusable_state=model.reusable_state,
            graphs=input_kinds(model, self.state, graphs.host_tables, graphs.inputs),
            tensors=plan,
            files=dict(sorted((digests | weights).items())),
            host_tables=graphs.host_tables,
            ops=graphs.ops,
            coarse_activations=graphs.coarse_activations,
            mixed_steps=graphs.mixed_steps or not self.state,
            optional_logits=graphs.optional_logits,
            compiled=graphs.compiled,
            min_onnxruntime=None if graphs.compiled else recipe.device.oldest_onnxruntime,
        )
        return files | {MANIFEST: manifest_bytes(manifest)}
