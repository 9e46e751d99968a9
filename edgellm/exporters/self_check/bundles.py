"""The self-check of a bundle: random tokens through its runtime, and through Torch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import Provider
from edgellm.bundle.steps import packed_texts
from edgellm.checkpoints.source import SourceModel
from edgellm.devices import host
from edgellm.exporters.self_check.forced import IN_ENCODER
from edgellm.exporters.self_check.verdict import Check, judge
from edgellm.exporters.self_check.weights import AuditedWeights
from edgellm.exporters.taps import TappedEngine, Values
from edgellm.models.reference.runner import Reference
from edgellm.progress import progress
from edgellm.quant.activations import activation_hook
from edgellm.runtime.backends.libraries import kernel_set
from edgellm.runtime.cache.state import Inputs

# Prefill from nothing, prefill on top of a past, and decode.
_CHUNK_ENDS = (17, 30, 31, 32)
# The export's values, and the same run in Torch, given a reference and an activation hook.
_Trial = tuple[Values, Callable[..., Tensor]]


def check_bundle(
    bundle: Bundle, source_model: SourceModel, provider: Provider = "cpu", seed: int = 0
) -> Check:
    """An export checks on the CPU, since its machine may have no GPU."""
    manifest = bundle.manifest
    model = source_model.model
    ends = sorted({min(end, manifest.context) for end in _CHUNK_ENDS})
    ids = np.random.default_rng(seed).integers(manifest.vocab_size, size=ends[-1]).tolist()

    with progress("Checking against Torch", 2, "stage") as bar:
        engine = TappedEngine(bundle, provider, host.default_threads(), copy_weights=False)
        exported, in_torch = (_texts if manifest.encoding else _sequence)(engine, ids, ends)
        del engine
        bar.update()
        weights = AuditedWeights(
            source_model.weights, bundle.weights, manifest.tensors, manifest.method
        )
        hook = activation_hook(manifest, kernel_set(provider))
        exact = partial(in_torch, Reference(model, weights), None)
        quantized = partial(in_torch, Reference(model, weights, manifest.kv_dtype), hook)
        noisy = hook or manifest.kv_dtype != "float32"
        return weights.or_failure(judge(model, exported, exact, quantized if noisy else None))


def _sequence(engine: TappedEngine, ids: list[int], ends: list[int]) -> _Trial:
    """One sequence, fed in chunks. An encoder-decoder has the first chunk as its source."""
    source = ids[: ends[0]] if engine.manifest.task == "text2text" else None
    encoded = _encoded(engine, packed_texts([source])) if source else {}
    values = engine.trace(ids, ends, engine.read_source(source) if source else None)
    values |= {IN_ENCODER + name: x for name, x in encoded.items()}
    chunks = np.diff([0, *ends]).tolist()
    return values, lambda runner, hook: runner.logits(ids, chunks=chunks, hook=hook, source=source)


def _texts(engine: TappedEngine, ids: list[int], ends: list[int]) -> _Trial:
    """Each chunk is a text, and all share a step."""
    encoding = engine.manifest.encoding
    assert encoding
    step = packed_texts([ids[a:b] for a, b in pairwise([0, *ends])], encoding.padding_id)
    step["wanted"] = np.arange(len(ids))
    step["types"] = step["wanted"] % max(encoding.types, 1)
    return _encoded(engine, step), lambda reference, hook: reference.encode(step, hook)[0]


def _encoded(engine: TappedEngine, step: Inputs) -> Values:
    return {
        name: torch.from_numpy(x) for name, x in engine.encoder_outputs(step, taps=True).items()
    }
