"""Prefill and decode of every contender, in alternating rounds."""

import time
from statistics import median

import numpy as np
import psutil

import edgellm
from benchmarks.contenders import Contender
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.manifest import KvState, Sampling
from edgellm.devices.host import read_bandwidth
from edgellm.exporters.residency import residency
from edgellm.models.anatomy import dissect
from edgellm.progress import progress
from edgellm.quant.sources import read_bundle
from edgellm.runtime.sampling import Sampler

NEW_TOKENS = 64
_RATES = ("prefill", "decode", "long_decode")
_REACH = 0.85
_LENGTHS = (1_000, 100_000)
_SAMPLERS = {
    "greedy": Sampling(),
    "top-k 64 and top-p 0.95": Sampling(temperature=1, top_k=64, top_p=0.95),
    "top-p 0.95": Sampling(temperature=1, top_p=0.95),
    "no filter": Sampling(temperature=1),
}


def _bytes_per_step(ours: Contender) -> int:
    stored = read_bundle(open_bundle(ours.path))
    anatomy = dissect(stored.model, stored.model.state_specs("float32"))
    return residency(stored.model, anatomy, open_bundle(ours.path).manifest.tensors).per_token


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
        for sequence, own in zip((short, long), times, strict=True):
            started = time.perf_counter()
            sequence.feed([token])
            own.append(time.perf_counter() - started)
    for sequence, length, own, size in zip((short, long), _LENGTHS, times, resident, strict=True):
        print(
            f"After {length:,} tokens: {median(own) * 1e3:.2f} ms a token, "
            f"{sequence.snapshot().nbytes:,} bytes of state, {size / 1e6:.1f} MB resident."
        )


def _still_in_reach(
    peers: list[Contender], results: dict[str, list[dict[str, float]]]
) -> list[Contender]:
    """A peer that is far behind another in every column is not timed again."""

    def best(peer: Contender, key: str) -> float:
        return max(run[key] for run in results[peer.label])

    leading = {key: max((best(peer, key) for peer in peers), default=0) for key in _RATES}
    return [p for p in peers if any(best(p, key) > _REACH * leading[key] for key in _RATES)]


def compare_speed(
    ours: Contender, peers: list[Contender], prompt: list[int], threads: int, rounds: int
) -> None:
    everyone = [ours, *peers]
    results: dict[str, list[dict[str, float]]] = {contender.label: [] for contender in everyone}
    bandwidths = []
    job = {"prompt": prompt, "new_tokens": NEW_TOKENS, "context": len(prompt) + 2 * NEW_TOKENS}
    running = everyone
    with progress("Timing", rounds, "round") as bar:
        for number in range(rounds):
            bandwidths.append(read_bandwidth(threads, 1 << 30))
            for contender in reversed(running) if number % 2 else running:
                results[contender.label].append(contender.run(threads=threads, **job))
            running = [ours, *_still_in_reach(peers, results)]
            bar.update()

    medians = {
        label: {key: median(run[key] for run in runs) for key in runs[0]}
        for label, runs in results.items()
    }
    tokens = f"{len(prompt):,}"
    print(f"\nTokens/s on {threads} threads, medians of {rounds} rounds\n")
    print(
        f"| Engine | Weights, MB | Prefill {tokens} | Decode | Decode after {tokens} | "
        "Peak RSS, MB | Rounds |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for contender in everyone:
        row = medians[contender.label]
        runs = len(results[contender.label])
        rates = " | ".join(f"{row[key]:.1f}" for key in _RATES)
        size, peak = contender.weight_bytes / 1e6, row["peak_bytes"] / 1e6
        print(f"| {contender.label} | {size:,.0f} | {rates} | {peak:,.0f} | {runs} |")
    if not peers:
        return
    ratios = " | ".join(
        f"{medians[ours.label][key] / max(medians[peer.label][key] for peer in peers):.2f}"
        for key in _RATES
    )
    print(f"| edgellm / the fastest peer | | {ratios} | | |")

    if open_bundle(ours.path).manifest.provider != "cpu":
        return
    bandwidth = median(bandwidths)
    limit = bandwidth / _bytes_per_step(ours)
    print(
        f"\nMemory reads at {bandwidth / 1e9:.1f} GB/s. To read our weights for each token "
        f"allows {limit:.0f} tokens/s, "
        f"and decode reaches {medians[ours.label]['decode'] / limit:.0%}."
    )


def compare_at_depth(ours: Contender, peers: list[Contender], context: int, threads: int) -> None:
    """We run before and after the peers, and count the slower. A peer far behind drops out."""
    for depth in (2048, min(8192, context - NEW_TOKENS - 8)):
        prompt = np.random.default_rng(0).integers(1000, size=depth).tolist()
        job = {"prompt": prompt, "new_tokens": NEW_TOKENS, "context": depth + NEW_TOKENS + 8}
        first, *rates, last = (
            c.run(threads=threads, deep=True, **job)["decode"] for c in (ours, *peers, ours)
        )
        print(f"\nDecode after {depth:,} tokens\n\n| {ours.label} | {first:.1f}, {last:.1f} |")
        for peer, rate in zip(peers, rates, strict=True):
            print(f"| {peer.label} | {rate:.1f} |")
        print(f"| edgellm / the fastest peer | {min(first, last) / max(rates):.2f} |", flush=True)
        peers = [peer for peer, rate in zip(peers, rates, strict=True) if rate > 0.7 * max(rates)]
