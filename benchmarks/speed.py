"""Prefill and decode of every contender, in alternating rounds."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from benchmarks.contenders import Contender
from edgellm.progress import progress

NEW_TOKENS = 64
_RATES = ("prefill", "decode", "long_decode")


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
    limit = bandwidth / ours.weight_bytes
    print(
        f"\nMemory reads at {bandwidth / 1e9:.1f} GB/s. To read all our weights for each token "
        f"allows {limit:.0f} tokens/s, "
        f"and decode reaches {medians[ours.label]['decode'] / limit:.0%}."
    )
