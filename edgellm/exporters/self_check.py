"""Comparing a new bundle with Torch on the same rounded weights."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import BITS, Manifest
from edgellm.bundle.steps import packed_texts
from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.experts import ExpertMatrix
from edgellm.models.reference import Reference
from edgellm.models.streaming import ActivationHook
from edgellm.progress import progress
from edgellm.quant.activations import activation_rounding
from edgellm.quant.weights_file import BundleWeights
from edgellm.runtime.engine import Engine, Logits
from edgellm.runtime.libraries import kernel_set
from edgellm.runtime.sequence import Sequence

# Prefill from nothing, prefill on top of a past, and decode.
_CHUNK_ENDS = (17, 30, 31, 32)
_FLOAT_TOLERANCE = 1e-3  # for sums in another order
# The last bit decides where two experts all but tie, and whether a token with quantized
# activations becomes an attention sink. That depends on the tokens; a fault does not.
_DRAWS = 4


@dataclass(frozen=True)
class Check:
    error: float
    tolerance: float


def relative_error(logits: Tensor, expected: Tensor) -> float:
    """The difference as a share of the logits' spread, both as root mean squares."""
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    return float((logits - expected).norm() / spread.clamp(min=1e-30))


def judged(actual: Tensor, expected: Tensor, rounded: Tensor) -> Check:
    """`rounded` shows how far this model's logits move when Torch rounds as the runtime does."""
    allowed = _FLOAT_TOLERANCE + 3 * relative_error(rounded, expected)
    return Check(relative_error(actual, expected), allowed)


def self_check(bundle: Bundle, model: LanguageModel) -> Check:
    routed = any(isinstance(module, ExpertMatrix) for module in model.modules())
    manifest = bundle.manifest
    quantized = manifest.precision in BITS and manifest.provider == "cpu" and not manifest.compiled
    for seed in range(_DRAWS if routed or quantized else 1):
        check = compare(bundle, model, seed)
        if check.error <= check.tolerance:
            return check
    raise mismatch(check)


def mismatch(check: Check) -> EdgellmError:
    return EdgellmError(
        f"The export does not match Torch: its logits differ by {check.error:.2g} of their spread, "
        f"and rounding explains {check.tolerance:.2g}. Nothing was written; please report this."
    )


def compare(bundle: Bundle, model: LanguageModel, seed: int, engine: Engine | None = None) -> Check:
    """Without an engine, it runs on the CPU, since the machine that exports may have no GPU."""
    manifest = bundle.manifest
    ends = sorted({0, *(min(end, manifest.context) for end in _CHUNK_ENDS)})
    ids = np.random.default_rng(seed).integers(manifest.vocab_size, size=ends[-1]).tolist()
    kv_dtype, weights = manifest.kv_dtype, BundleWeights(bundle.weights, manifest.tensors)
    provider = engine.provider if engine else "cpu"
    hook = activation_rounding(manifest, provider, kernel_set(provider))
    pieces = [ids[start:end] for start, end in pairwise(ends)]
    trial = _Texts(manifest, pieces) if manifest.encoding else _Chunks(manifest, pieces)

    with progress("Checking against Torch", 3, "run") as bar:
        threads = max(1, host.default_threads() - 1)  # a core is left to release pages
        engine = engine or Engine(bundle, "cpu", threads, copy_weights=False)
        with _releasing_pages(bundle.weights):
            actual = torch.from_numpy(trial.on_engine(engine))
        del engine
        bar.update()
        expected = rounded = trial.in_torch(Reference(model, weights), None)
        bar.update()
        if hook or kv_dtype != "float32":
            rounded = trial.in_torch(Reference(model, weights, kv_dtype), hook)
    return judged(actual, expected, rounded)


class _Chunks:
    """One sequence, fed a piece at a time. An encoder-decoder has the first piece as its source."""

    def __init__(self, manifest: Manifest, pieces: list[list[int]]) -> None:
        self._pieces, self._source = pieces, pieces[0] if manifest.task == "text2text" else None

    def on_engine(self, engine: Engine) -> Logits:
        sequence = Sequence(engine, engine.read_source(self._source) if self._source else None)
        return np.concatenate([sequence.feed(piece, all_logits=True) for piece in self._pieces])

    def in_torch(self, reference: Reference, hook: ActivationHook | None) -> Tensor:
        ids, chunks = list(chain(*self._pieces)), list(map(len, self._pieces))
        return reference.logits(ids, chunks=chunks, hook=hook, source=self._source)


class _Texts:
    """Each piece is a text, and all share a step. Both the head and the states are compared."""

    def __init__(self, manifest: Manifest, pieces: list[list[int]]) -> None:
        assert manifest.encoding
        self._step = packed_texts(pieces, manifest.encoding.padding_id)
        self._step["wanted"] = np.arange(len(self._step["ids"]))
        self._step["types"] = self._step["wanted"] % max(manifest.encoding.types, 1)

    def on_engine(self, engine: Engine) -> Logits:
        return np.concatenate(engine.encode(self._step), axis=1)

    def in_torch(self, reference: Reference, hook: ActivationHook | None) -> Tensor:
        return torch.cat(reference.encode(self._step, hook), dim=1)


@contextmanager
def _releasing_pages(path: Path) -> Iterator[None]:
    """Keep unmapping the pages of `path` that the engine reads, or all would be resident."""
    if sys.platform != "linux":
        yield
        return
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if m.path == str(path.resolve())]
    ranges = [[int(address, 16) for address in m.addr.split("-")] for m in maps]
    madvise, done = ctypes.CDLL(None).madvise, threading.Event()
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def release() -> None:
        while not done.wait(0.002):
            for start, end in ranges:
                madvise(start, end - start, mmap.MADV_DONTNEED)

    thread = threading.Thread(target=release)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
