"""What our own decode step costs: with more tokens, with sampling, and far into a sequence."""

import time
from statistics import median

import numpy as np
import psutil

import edgellm
from benchmarks.peers.contenders import Contender
from benchmarks.suites.speed import NEW_TOKENS
from edgellm.bundle.generation import Sampling
from edgellm.bundle.state import KvState
from edgellm.runtime.sampling.sampler import Sampler

_WIDTHS, _TURNS = (1, 2, 4, 8), 20
_LENGTHS = (1_000, 100_000)
_SAMPLERS = {
    "greedy": Sampling(),
    "top-k 64 and top-p 0.95": Sampling(temperature=1, top_k=64, top_p=0.95),
    "top-p 0.95": Sampling(temperature=1, top_p=0.95),
    "no filter": Sampling(temperature=1),
}


def time_wide_steps(ours: Contender, threads: int) -> None:
    """With logits for every token, as in speculation. One sequence gives all the same context."""
    model, rng = edgellm.load(ours.path, threads=threads), np.random.default_rng(0)
    sequence = model.start()
    times: dict[int, list[float]] = {width: [] for width in _WIDTHS}
    for number in range(1 + _TURNS):
        for width in reversed(_WIDTHS) if number % 2 else _WIDTHS:
            ids = rng.integers(model.manifest.vocab_size, size=width)
            started = time.perf_counter()
            sequence.feed(ids, all_logits=True)
            times[width].append(time.perf_counter() - started)
    costs = {
        width: median(seconds[1:]) for width, seconds in times.items()
    }  # the first turn warms up
    multiples = ", ".join(f"{width} tokens {costs[width] / costs[1]:.2f}" for width in _WIDTHS[1:])
    print(f"A step of one token takes {costs[1] * 1e3:.2f} ms. As multiples of it: {multiples}.")


def time_sampling(ours: Contender, threads: int) -> None:
    """Inside a real decode loop, where each step leaves the caches cold."""
    model, shares = edgellm.load(ours.path, threads=threads), []
    for name, settings in _SAMPLERS.items():
        sequence, sampler, token = model.start(), Sampler(settings, 0), 2
        steps, draws = [], []
        for _ in range(NEW_TOKENS):
            started = time.perf_counter()
            logits = sequence.feed([token])
            fed = time.perf_counter()
            token = sampler.sample(logits)
            draws.append(time.perf_counter() - fed)
            steps.append(fed - started)
        shares.append(f"{name} {median(draws) / median(steps):.1%}")
    print(
        f"Sampling over {model.manifest.vocab_size:,} logits, "
        f"as a share of a step: {', '.join(shares)}."
    )


def time_long_run(ours: Contender, threads: int) -> None:
    """For a model whose state does not grow: a short and a long sequence, taking turns."""
    model, rng = edgellm.load(ours.path, threads=threads), np.random.default_rng(0)
    if any(isinstance(spec, KvState) for spec in model.manifest.state):
        return
    short, long, resident = model.start(), model.start(), []
    short.feed(rng.integers(model.manifest.vocab_size, size=_LENGTHS[0]))
    for length in _LENGTHS:
        while long.length < length:
            long.feed(rng.integers(model.manifest.vocab_size, size=_LENGTHS[0]))
        resident.append(psutil.Process().memory_info().rss)
    times: tuple[list[float], ...] = ([], [])
    for token in range(256):
        for sequence, seconds in zip((short, long), times, strict=True):
            started = time.perf_counter()
            sequence.feed([token])
            seconds.append(time.perf_counter() - started)
    for sequence, length, seconds, size in zip(
        (short, long), _LENGTHS, times, resident, strict=True
    ):
        print(
            f"After {length:,} tokens: {median(seconds) * 1e3:.2f} ms a token, "
            f"{sequence.snapshot().nbytes:,} bytes of state, {size / 1e6:.1f} MB resident."
        )
