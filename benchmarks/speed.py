"""Prefill and decode of every contender, in alternating rounds."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

import edgellm
from benchmarks.contenders import Contender
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.manifest import Sampling
from edgellm.progress import progress
from edgellm.runtime.sampling import Sampler

NEW_TOKENS = 64
_RATES = ("prefill", "decode", "long_decode")
_SAMPLERS = {
    "greedy": Sampling(),
    "top-k 64 and top-p 0.95": Sampling(temperature=1, top_k=64, top_p=0.95),
    "top-p 0.95": Sampling(temperature=1, top_p=0.95),
    "no filter": Sampling(temperature=1),
}


def read_bandwidth(threads: int) -> float:
    """Bytes a second that these threads read from memory, at the best of five passes."""
    parts = np.array_split(np.ones(1 << 28, np.uint32), threads)
    best = float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - started)
    return sum(part.nbytes for part in parts) / best


def _bytes_per_step(ours: Contender) -> int:
    """The weights file, less the tables of which a step reads one row."""
    manifest = open_bundle(ours.path).manifest
    starts = sorted(stored.offset for stored in manifest.tensors.values())
    ends = dict(zip(starts, [*starts[1:], ours.weight_bytes], strict=True))
    tables = (manifest.tensors[name].offset for name in manifest.host_tables)
    return ours.weight_bytes - sum(ends[start] - start for start in tables)


def time_sampling(ours: Contender, threads: int) -> None:
    """Inside a real decode loop, where each step leaves the caches cold."""
    model, shares = edgellm.load(ours.path, threads=threads), []
    for name, settings in _SAMPLERS.items():
        sequence, sampler, token = model.start(), Sampler(settings, 0, []), 2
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


def compare_speed(
    ours: Contender, peers: list[Contender], prompt: list[int], threads: int, rounds: int
) -> None:
    everyone = [ours, *peers]
    results: dict[str, list[dict[str, float]]] = {contender.label: [] for contender in everyone}
    bandwidths = []
    job = {"prompt": prompt, "new_tokens": NEW_TOKENS, "context": len(prompt) + 2 * NEW_TOKENS}
    with progress("Timing", rounds * len(everyone), "run") as bar:
        for number in range(rounds):
            bandwidths.append(read_bandwidth(threads))
            for contender in reversed(everyone) if number % 2 else everyone:
                results[contender.label].append(contender.run(threads=threads, **job))
                bar.update()

    medians = {
        label: {key: median(run[key] for run in runs) for key in runs[0]}
        for label, runs in results.items()
    }
    tokens = f"{len(prompt):,}"
    print(f"\nTokens/s on {threads} threads, medians of {rounds} rounds\n")
    print(
        f"| Engine | Weights, MB | Prefill {tokens} | Decode | Decode after {tokens} | "
        "Peak RSS, MB |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for contender in everyone:
        row = medians[contender.label]
        rates = " | ".join(f"{row[key]:.1f}" for key in _RATES)
        size, peak = contender.weight_bytes / 1e6, row["peak_bytes"] / 1e6
        print(f"| {contender.label} | {size:,.0f} | {rates} | {peak:,.0f} |")
    ratios = " | ".join(
        f"{medians[ours.label][key] / max(medians[peer.label][key] for peer in peers):.2f}"
        for key in _RATES
    )
    print(f"| edgellm / the fastest peer | | {ratios} | |")

    bandwidth = median(bandwidths)
    limit = bandwidth / _bytes_per_step(ours)
    print(
        f"\nMemory reads at {bandwidth / 1e9:.1f} GB/s. To read our weights for each token "
        f"allows {limit:.0f} tokens/s, "
        f"and decode reaches {medians[ours.label]['decode'] / limit:.0%}."
    )
