"""Timing prefill and decode."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.progress import progress
from edgellm.runtime.model import Model


@dataclass(frozen=True)
class Speed:
    provider: str
    threads: int
    native_kernels: bool
    prompt_tokens: int
    new_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_memory_bytes: int


def measure_speed(model: Model, prompt_tokens: int, new_tokens: int, rounds: int) -> Speed:
    """Medians over `rounds`, each a prompt of random ids and then greedy steps."""
    if prompt_tokens + new_tokens > model.manifest.context:
        raise EdgellmError(
            f"{prompt_tokens:,} + {new_tokens:,} tokens do not fit the model's context of "
            f"{model.manifest.context:,}. Lower --prompt-tokens or --new-tokens."
        )
    prompt = np.random.default_rng(0).integers(model.manifest.vocab_size, size=prompt_tokens)
    model.start().feed(prompt[:8])  # brings the weights in from disk
    prefill, decode = [], []
    with progress("Timing", rounds, "round") as bar:
        for _ in range(rounds):
            sequence = model.start()
            started = time.perf_counter()
            logits = sequence.feed(prompt)
            prefilled = time.perf_counter()
            for _ in range(new_tokens):
                logits = sequence.feed([int(logits.argmax())])
            decode.append(new_tokens / (time.perf_counter() - prefilled))
            prefill.append(prompt_tokens / (prefilled - started))
            bar.update()
    return Speed(
        provider=model.engine.provider,
        threads=model.engine.threads,
        native_kernels=model.engine.native,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        prefill_tokens_per_second=statistics.median(prefill),
        decode_tokens_per_second=statistics.median(decode),
        peak_memory_bytes=host.peak_memory(),
    )
