"""Timing prefill and decode."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgellm import system
from edgellm.errors import EdgellmError
from edgellm.progress import progress
from edgellm.runtime.model import Model


@dataclass(frozen=True)
class Speed:
    engine: str
    provider: str
    threads: int
    native_kernels: bool
    kernels: str | None
    prompt_tokens: int
    new_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_memory_bytes: int


def _one_round(model: Model, prompt: NDArray[np.int64], new_tokens: int) -> tuple[float, float]:
    """The seconds of prefill, and of decode."""
    started = time.perf_counter()
    if model.manifest.encoding:
        model.encode(prompt)
        return time.perf_counter() - started, math.inf
    is_source = model.manifest.task == "text2text"
    sequence = model.start(prompt if is_source else None)
    logits = sequence.feed([0] if is_source else prompt)
    prefilled = time.perf_counter()
    for _ in range(new_tokens):
        logits = sequence.feed([int(logits.argmax())])
    return prefilled - started, time.perf_counter() - prefilled


def measure_speed(model: Model, prompt_tokens: int, new_tokens: int, rounds: int) -> Speed:
    """Medians over `rounds`, each a prompt of random ids and then greedy steps."""
    new_tokens = 0 if model.manifest.encoding else new_tokens
    if prompt_tokens + new_tokens > model.manifest.context:
        raise EdgellmError(
            f"{prompt_tokens:,} + {new_tokens:,} tokens do not fit the model's context of "
            f"{model.manifest.context:,}. Lower --prompt-tokens or --new-tokens."
        )
    prompt = np.random.default_rng(0).integers(model.manifest.vocab_size, size=prompt_tokens)
    _one_round(model, prompt[:8], 1)  # brings the weights in from disk
    seconds = []
    with progress("Timing", rounds, "round") as bar:
        for _ in range(rounds):
            seconds.append(_one_round(model, prompt, new_tokens))
            bar.update()
    return Speed(
        engine=model.engine.backend.name,
        provider=model.engine.provider,
        threads=model.engine.threads,
        native_kernels=model.engine.native,
        kernels=model.engine.kernels,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        prefill_tokens_per_second=statistics.median(prompt_tokens / s for s, _ in seconds),
        decode_tokens_per_second=statistics.median(new_tokens / s for _, s in seconds),
        peak_memory_bytes=system.peak_memory(),
    )
