"""Everything in a bundle but its weights, for any choice of formats."""

import hashlib
import json
from functools import partial

import onnx_ir as ir

from edgellm.bundle.folder import manifest_bytes
from edgellm.bundle.manifest import (
    BITS,
    CONFIG,
    GRAPH,
    KV_DTYPES,
    MANIFEST,
    STEP_TOKENS,
    WEIGHTS,
    FileDigest,
    Manifest,
    StateSpec,
    StoredTensor,
)
from edgellm.exporters.capture import capture
from edgellm.exporters.onnx.fuse import fuse
from edgellm.exporters.onnx.gpu.lower import lower_for_gpu
from edgellm.exporters.onnx.graph import lowered, translated_step
from edgellm.exporters.ranges import narrow_products
from edgellm.exporters.recipe import Recipe
from edgellm.exporters.residency import residency
from edgellm.models.anatomy import dissect
from edgellm.models.original import Original
from edgellm.models.weights import matrices
from edgellm.progress import progress
from edgellm.quant.layouts import stock_experts
from edgellm.quant.weights_file import file_bytes


def step_graph(original: Original, state: tuple[StateSpec, ...]) -> ir.Model:
    with progress("Building the graph", 2, "stage") as bar:
        program = capture(original.model, state)
        bar.update()
        return translated_step(program, state)


class Contents:
    def __init__(self, original: Original, recipe: Recipe) -> None:
        self._original, self._recipe = original, recipe
        self._state = original.model.state_specs(KV_DTYPES[recipe.kv_cache])
        self._step = step_graph(original, self._state)
        self._anatomy = dissect(original.model, self._state)
        self._narrow = narrow_products(original) if recipe.activations == "fp16" else ()

    def files(self, plan: dict[str, StoredTensor], weights: FileDigest) -> dict[str, bytes]:
        original, recipe, model = self._original, self._recipe, self._original.model
        provider, on_gpu = recipe.provider, recipe.provider != "cpu"
        # A GPU looks nothing up: no table then takes its memory, or meets a limit on size.
        looked_up = {id(table) for table in self._anatomy.lookups if on_gpu}
        own = matrices(model).items()
        host_tables = tuple(name for name, m in own if m.on_host or id(m.weight) in looked_up)
        stock = stock_experts(model, {name: t.format for name, t in plan.items()}, provider)
        for_gpu = partial(
            lower_for_gpu, provider=provider, narrow=self._narrow, stock_experts=stock
        )
        graph = lowered(self._step, plan, host_tables, for_gpu if on_gpu else fuse)
        memory = residency(model, self._anatomy, plan)
        texts = {CONFIG: json.dumps(original.config, indent=1), **original.text.files}
        files = {name: text.encode() for name, text in texts.items()}
        files[GRAPH] = ir.to_proto(graph).SerializeToString()
        digests = {n: FileDigest(len(b), hashlib.sha256(b).hexdigest()) for n, b in files.items()}
        manifest = Manifest(
            source=original.source,
            precision=recipe.precision,
            method=recipe.method if recipe.precision in BITS else None,
            device=recipe.device.name,
            provider=provider,
            activations=recipe.activations,
            fp16_products=self._narrow,
            required_bytes=memory.resident if on_gpu else memory.per_token,
            min_onnxruntime=recipe.device.oldest_onnxruntime,
            vocab_size=model.vocab_size,
            context=model.context,
            step_tokens=STEP_TOKENS,
            mixed_steps=not on_gpu,
            generation=original.text.generation,
            special_tokens=original.text.special_tokens,
            ops=tuple(function.name for function in graph.functions.values()),
            state=self._state,
            host_tables=host_tables,
            tensors=plan,
            files=dict(sorted((digests | {WEIGHTS: weights}).items())),
        )
        return files | {MANIFEST: manifest_bytes(manifest)}

    def folder_bytes(self, plan: dict[str, StoredTensor]) -> int:
        weights = FileDigest(file_bytes(plan), hashlib.sha256().hexdigest())
        return weights.size + sum(map(len, self.files(plan, weights).values()))
