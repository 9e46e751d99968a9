"""Comparing a new bundle with Torch on the same rounded weights."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import WEIGHTS
from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.models.causal_lm import CausalLM
from edgellm.models.layers.experts import Experts
from edgellm.models.reference import Reference
from edgellm.progress import progress
from edgellm.quant.activations import activation_rounding
from edgellm.quant.weights_file import BundleWeights
from edgellm.runtime.engine import Engine
from edgellm.runtime.libraries import kernel_library
from edgellm.runtime.sequence import Sequence

# Prefill from nothing, prefill on top of a past, and decode.
_CHUNK_ENDS = (17, 30, 31, 32)
_FLOAT_TOLERANCE = 1e-3  # for sums in another order
# Where two experts all but tie, the last bit decides. That depends on the tokens; a fault does not.
_ROUTED_DRAWS = 4


@dataclass(frozen=True)
class Check:
    error: float
    tolerance: float


def relative_error(logits: Tensor, expected: Tensor) -> float:
    """The difference as a share of the logits' spread, both as root mean squares."""
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    return float((logits - expected).norm() / spread.clamp(min=1e-30))


def self_check(bundle: Bundle, model: CausalLM) -> Check:
    routed = any(isinstance(module, Experts) for module in model.modules())
    for seed in range(_ROUTED_DRAWS if routed else 1):
        check = compare(bundle, model, seed)
        if check.error <= check.tolerance:
            return check
    raise EdgellmError(
        f"The export does not match Torch: its logits differ by {check.error:.2g} of their spread, "
        f"and rounding explains {check.tolerance:.2g}. Nothing was written; please report this."
    )


def compare(bundle: Bundle, model: CausalLM, seed: int, engine: Engine | None = None) -> Check:
    """Without an engine, it runs on the CPU, since the machine that exports may have no GPU."""
    manifest = bundle.manifest
    ends = sorted({0, *(min(end, manifest.context) for end in _CHUNK_ENDS)})
    ids = np.random.default_rng(seed).integers(manifest.vocab_size, size=ends[-1]).tolist()
    chunks = np.diff(ends).tolist()
    kv_dtype, weights = manifest.kv_dtype, BundleWeights(bundle.folder, manifest.tensors)
    tolerance = _FLOAT_TOLERANCE
    provider = engine.provider if engine else "cpu"
    hook = activation_rounding(manifest, provider, native=kernel_library(provider) is not None)

    with progress("Checking against Torch", 3, "run") as bar:
        logits = _run_bundle(bundle, engine, [ids[start:end] for start, end in pairwise(ends)])
        bar.update()
        expected = Reference(model, weights).logits(ids, chunks=chunks)
        bar.update()
        if hook or kv_dtype != "float32":
            # How far rounded activations and KV move the logits depends on the model.
            rounded = Reference(model, weights, kv_dtype).logits(ids, chunks=chunks, hook=hook)
            tolerance += 3 * relative_error(rounded, expected)

    return Check(relative_error(logits, expected), tolerance)


def _run_bundle(bundle: Bundle, engine: Engine | None, chunks: list[list[int]]) -> Tensor:
    threads = max(1, host.default_threads() - 1)  # a core is left to release pages
    sequence = Sequence(engine or Engine(bundle, "cpu", threads, copy_weights=False))
    with _releasing_pages(bundle.folder / WEIGHTS):
        return torch.cat([torch.from_numpy(sequence.feed(c, all_logits=True)) for c in chunks])


@contextmanager
def _releasing_pages(path: Path) -> Iterator[None]:
    """Keep unmapping the pages of `path` that ONNX Runtime reads, or all would be resident."""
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
