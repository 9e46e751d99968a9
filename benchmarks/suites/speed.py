"""Prefill and decode of every contender, in alternating rounds."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.machine import Limits, describe_machine
from benchmarks.peers.contenders import Contender
from benchmarks.peers.worker import WARM_UP
from edgellm.bundle.folder import open_bundle
from edgellm.progress import progress

NEW_TOKENS = 64
_REACH = 0.85

# Every round's figure, by the contender's label and then by the measure.
Results = dict[str, dict[str, list[float]]]


def main_length(lengths: Sequence[int]) -> int:
    """Decode and peak memory go with this prompt. Each longer one has a process of its own."""
    return max((length for length in lengths if length <= WARM_UP), default=min(lengths))


def _in_reach(peers: list[Contender], results: Results, keys: list[str]) -> list[Contender]:
    """Without those that are far behind another in every one of these measures."""

    def best(peer: Contender, key: str) -> float:
        return max(results[peer.label][key])

    leading = {key: max((best(peer, key) for peer in peers), default=0) for key in keys}
    return [p for p in peers if any(best(p, key) > _REACH * leading[key] for key in keys)]


def _for_long_prompts(peers: list[Contender], results: Results, key: str) -> list[Contender]:
    """Length changes the order of kinds of attention, but not of weight formats within a kind."""
    kinds = defaultdict(list)
    for peer in peers:
        kinds[peer.engine, peer.settings.get("flash_attn")].append(peer)
    best = [max(variants, key=lambda p: max(results[p.label][key])) for variants in kinds.values()]
    near = _in_reach(peers, results, [key])
    return [peer for peer in peers if peer in best or peer in near]


def compare_speed(
    ours: Contender,
    peers: list[Contender],
    prompt: list[int],
    threads: int,
    rounds: int,
    lengths: Sequence[int] = (),
) -> None:
    """Times prompts of these `lengths`, cut from `prompt`, or else the whole of it."""
    lengths = sorted({*lengths}) or [len(prompt)]
    main = main_length(lengths)
    shorter = [length for length in lengths if length < main]
    short_keys = [*(f"prefill {length}" for length in (*shorter, main)), "decode", "long_decode"]
    results: Results = {contender.label: defaultdict(list) for contender in (ours, *peers)}
    on_cpu = open_bundle(ours.path).manifest.provider == "cpu"
    limits = Limits(ours.path, threads) if on_cpu else None

    def race(number: int, rivals: list[Contender], length: int, **job: Any) -> None:
        job |= {"prompt": prompt[:length], "context": length + 2 * NEW_TOKENS, "threads": threads}
        for contender in [ours, *rivals][:: -1 if number % 2 else 1]:
            for key, value in contender.run(**job).items():
                results[contender.label][key].append(value)

    running, running_long = peers, dict[int, list[Contender]]()
    with progress("Timing", rounds, "round") as bar:
        for number in range(rounds):
            if limits:
                limits.measure()
            race(number, running, main, shorter=shorter, new_tokens=NEW_TOKENS)
            running = _in_reach(peers, results, short_keys)
            for length in (length for length in lengths if length > main):
                if not number:
                    running_long[length] = _for_long_prompts(peers, results, f"prefill {main}")
                rivals, key = running_long[length], f"prefill {length}"
                race(number, rivals, length, long=True)
                running_long[length] = _in_reach(rivals, results, [key])
            bar.update()

    machine = f" {describe_machine(limits.kernels)}" if limits else ""
    print(f"\nTokens/s on {threads} threads, medians of {rounds} rounds.{machine}\n")
    columns = {f"prefill {length}": f"Prefill {length:,}" for length in lengths}
    columns |= {"decode": "Decode", "long_decode": f"Decode after {main:,}"}
    _print_table(ours, peers, results, columns)
    if limits:
        timings = results[ours.label]
        prefill = {length: median(timings[f"prefill {length}"]) for length in lengths}
        limits.print_shares(median(timings["decode"]), prefill)


def _print_table(
    ours: Contender, peers: list[Contender], results: Results, columns: dict[str, str]
) -> None:
    medians = {
        label: {key: median(values) for key, values in timings.items()}
        for label, timings in results.items()
    }
    print(f"| Engine | Weights, MB | {' | '.join(columns.values())} | Peak RSS, MB | Rounds |")
    print(f"| --- |{' ---: |' * (len(columns) + 3)}")
    for contender in (ours, *peers):
        row, timings = medians[contender.label], results[contender.label]
        rates = " | ".join(f"{row[key]:.1f}" if key in row else "" for key in columns)
        fewest, *_, most = sorted(len(values) for values in timings.values())
        runs = most if fewest == most else f"{fewest} to {most}"
        size, peak = contender.weight_bytes / 1e6, row["peak_bytes"] / 1e6
        print(f"| {contender.label} | {size:,.0f} | {rates} | {peak:,.0f} | {runs} |")
    if peers:
        fastest = {key: max(medians[p.label].get(key, 0) for p in peers) for key in columns}
        ratios = " | ".join(f"{medians[ours.label][key] / fastest[key]:.2f}" for key in columns)
        print(f"| edgellm / the fastest peer | | {ratios} | | |", flush=True)
