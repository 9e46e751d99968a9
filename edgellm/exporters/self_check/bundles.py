"""The self-check of a bundle: random tokens through its runtime, and through Torch."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import Manifest, Provider
from edgellm.bundle.steps import packed_texts
from edgellm.checkpoints.source import SourceModel
from edgellm.devices import host
from edgellm.exporters.self_check.forced import IN_ENCODER
from edgellm.exporters.self_check.verdict import Check, judge
from edgellm.exporters.self_check.weights import AuditedWeights
from edgellm.exporters.taps import TappedEngine, Values
from edgellm.models.reference.runner import Reference
from edgellm.models.reference.streaming import ActivationHook
from edgellm.progress import progress
from edgellm.quant.activations import activation_hook
from edgellm.runtime.backends.libraries import kernel_set
from edgellm.runtime.cache.state import Inputs

# Prefill from nothing, prefill on top of a past, and decode.
_CHUNK_ENDS = (17, 30, 31, 32)


def check_bundle(
    bundle: Bundle, source_model: SourceModel, provider: Provider = "cpu", seed: int = 0
) -> Check:
    """An export checks on the CPU, since its machine may have no GPU."""
    manifest = bundle.manifest
    model = source_model.model
    ends = sorted({min(end, manifest.context) for end in _CHUNK_ENDS})
    ids = np.random.default_rng(seed).integers(manifest.vocab_size, size=ends[-1]).tolist()
    trial = (_Texts if manifest.encoding else _Sequence)(manifest, ids, ends)

    with progress("Checking against Torch", 2, "stage") as bar:
        engine = TappedEngine(bundle, provider, host.default_threads(), copy_weights=False)
        exported = trial.on_engine(engine)
        del engine
        bar.update()
        weights = AuditedWeights(
            source_model.weights, bundle.weights, manifest.tensors, manifest.method
        )
        hook = activation_hook(manifest, kernel_set(provider))
        exact = partial(trial.in_torch, Reference(model, weights), None)
        quantized = partial(trial.in_torch, Reference(model, weights, manifest.kv_dtype), hook)
        noisy = hook or manifest.kv_dtype != "float32"
        return weights.or_failure(judge(model, exported, exact, quantized if noisy else None))


class _Sequence:
    """One sequence, fed in chunks. An encoder-decoder has the first chunk as its source."""

    def __init__(self, manifest: Manifest, ids: list[int], ends: list[int]) -> None:
        self._ids = ids
        self._ends = ends
        self._source = ids[: ends[0]] if manifest.task == "text2text" else None

    def on_engine(self, engine: TappedEngine) -> Values:
        if not self._source:
            return engine.trace(self._ids, self._ends)
        encoded = _encoded(engine, packed_texts([self._source]))
        values = engine.trace(self._ids, self._ends, engine.read_source(self._source))
        return values | {IN_ENCODER + name: x for name, x in encoded.items()}

    def in_torch(self, reference: Reference, hook: ActivationHook | None) -> Tensor:
        chunks = np.diff([0, *self._ends]).tolist()
        return reference.logits(self._ids, chunks=chunks, hook=hook, source=self._source)


class _Texts:
    """Each chunk is a text, and all share a step."""

    def __init__(self, manifest: Manifest, ids: list[int], ends: list[int]) -> None:
        assert manifest.encoding
        texts = [ids[start:end] for start, end in pairwise([0, *ends])]
        self._step = packed_texts(texts, manifest.encoding.padding_id)
        self._step["wanted"] = np.arange(len(ids))
        self._step["types"] = self._step["wanted"] % max(manifest.encoding.types, 1)

    def on_engine(self, engine: TappedEngine) -> Values:
        return _encoded(engine, self._step)

    def in_torch(self, reference: Reference, hook: ActivationHook | None) -> Tensor:
        return reference.encode(self._step, hook)[0]


def _encoded(engine: TappedEngine, step: Inputs) -> Values:
    return {
        name: torch.from_numpy(x) for name, x in engine.encoder_outputs(step, taps=True).items()
    }
