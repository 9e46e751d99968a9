"""Everything in a bundle but its weights, for any choice of formats."""

import hashlib
import json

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
    StoredTensor,
)
from edgellm.exporters.capture import capture
from edgellm.exporters.onnx.graph import MIN_ONNXRUNTIME, lowered, translated_step
from edgellm.exporters.recipe import Recipe
from edgellm.models.original import Original
from edgellm.models.weights import matrices
from edgellm.progress import progress
from edgellm.quant.weights_file import file_bytes


class Contents:
    def __init__(self, original: Original, recipe: Recipe) -> None:
        self._original, self._recipe = original, recipe
        self._state = original.model.state_specs(KV_DTYPES[recipe.kv_cache])
        with progress("Building the graph", 2, "stage") as bar:
            program = capture(original.model, self._state)
            bar.update()
            self._step = translated_step(program, self._state)

    def files(self, plan: dict[str, StoredTensor], weights: FileDigest) -> dict[str, bytes]:
        original, recipe, model = self._original, self._recipe, self._original.model
        host_tables = tuple(name for name, module in matrices(model).items() if module.on_host)
        graph = lowered(self._step, plan, host_tables)
        texts = {CONFIG: json.dumps(original.config, indent=1), **original.text.files}
        files = {name: text.encode() for name, text in texts.items()}
        files[GRAPH] = ir.to_proto(graph).SerializeToString()
        digests = {n: FileDigest(len(b), hashlib.sha256(b).hexdigest()) for n, b in files.items()}
        manifest = Manifest(
            source=original.source,
            precision=recipe.precision,
            method=recipe.method if recipe.precision in BITS else None,
            min_onnxruntime=MIN_ONNXRUNTIME,
            vocab_size=model.vocab_size,
            context=model.context,
            step_tokens=STEP_TOKENS,
            mixed_steps=True,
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
