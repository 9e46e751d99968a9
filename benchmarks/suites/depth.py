"""Decode after a long prompt."""

import numpy as np

from benchmarks.machine import describe_machine, kernel_set
from benchmarks.peers.contenders import Contender
from benchmarks.suites.speed import NEW_TOKENS


def compare_at_depth(ours: Contender, peers: list[Contender], context: int, threads: int) -> None:
    """We run before and after the peers, and count the slower. A peer far behind drops out."""
    machine = describe_machine(kernel_set(ours.path))
    for depth in (2048, min(8192, context - NEW_TOKENS - 8)):
        prompt = np.random.default_rng(0).integers(1000, size=depth).tolist()
        job = {"prompt": prompt, "new_tokens": NEW_TOKENS, "context": depth + NEW_TOKENS + 8}
        first, *rates, last = (
            c.run(threads=threads, deep=True, **job)["decode"] for c in (ours, *peers, ours)
        )
        print(f"\nDecode after {depth:,} tokens. {machine}\n")
        print("| Engine | Tokens/s |\n| --- | ---: |")
        print(f"| {ours.label} | {first:.1f}, {last:.1f} |")
        for peer, rate in zip(peers, rates, strict=True):
            print(f"| {peer.label} | {rate:.1f} |")
        print(f"| edgellm / the fastest peer | {min(first, last) / max(rates):.2f} |", flush=True)
        peers = [peer for peer, rate in zip(peers, rates, strict=True) if rate > 0.7 * max(rates)]
