"""`make bench`."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

import edgellm
from benchmarks.peers import avx2
from benchmarks.peers.contenders import Contender, Models
from benchmarks.random_checkpoints import CONFIGS
from benchmarks.suites.depth import compare_at_depth
from benchmarks.suites.encoders import compare_encoders
from benchmarks.suites.kernels import compare_kernels
from benchmarks.suites.latency import time_waits
from benchmarks.suites.long_context import compare_lengths
from benchmarks.suites.mlir import compare_engines
from benchmarks.suites.quality import compare_drift, plot_drift
from benchmarks.suites.serving import compare_serving
from benchmarks.suites.speed import NEW_TOKENS, compare_speed, main_length
from benchmarks.suites.steps import time_long_run, time_sampling, time_wide_steps
from edgellm.analysis.drift.passages import default_text, passages, read_text_file
from edgellm.models.reference.runner import Reference

_CHUNKS = 16
_PUBLISHED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
_RANDOM = ["random-gemma4-e2b", "random-zaya1-8b", "random-mamba-130m"]
_PARTS = (
    "speed",
    "int8",
    "drift",
    "plain-drift",
    "kernels",
    "encoders",
    "serving",
    "mlir",
    "long",
    "depth",
    "waits",
)
_CALIBRATED_KINDS = ("IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M")


@click.command()
@click.option(
    "--model", "sources", multiple=True, default=[*_PUBLISHED, *_RANDOM], show_default=True
)
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=5, show_default=True)
@click.option(
    "--prompt-tokens",
    "lengths",
    type=click.IntRange(min=1),
    multiple=True,
    default=[16, 512, 4096],
    show_default=True,
)
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="The text for drift.")
@click.option("--only", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--reuse", is_flag=True, help="Keep our bundles from the last run.")
@click.option(
    "--method",
    type=click.Choice(["gptq", "rtn"]),
    default="gptq",
    show_default=True,
    help="Of our INT4 bundles for speed, depth and waits. rtn skips calibration.",
)
@click.option("--avx2", "only_avx2", is_flag=True, help="Hold every engine to AVX2.")
def main(
    sources: tuple[str, ...],
    threads: int,
    rounds: int,
    lengths: tuple[int, ...],
    text: Path | None,
    parts: tuple[str, ...],
    reuse: bool,
    method: str,
    only_avx2: bool,
) -> None:
    """Run edgellm beside its peers, and print Markdown tables."""
    hold: Callable[[list[Contender]], list[Contender]] = avx2.hold_peers if only_avx2 else list
    if only_avx2:
        avx2.hold_ours()
        if others := [part for part in parts if part not in avx2.PARTS]:
            print(f"These parts are not held to AVX2, and are left out: {', '.join(others)}.")
        parts = tuple(part for part in parts if part in avx2.PARTS)
    if "kernels" in parts:
        compare_kernels(threads, rounds)
    content = read_text_file(text, _CHUNKS) if text else default_text()
    if "encoders" in parts:
        compare_encoders(content, threads, rounds)
    if "serving" in parts:
        compare_serving(Models(_PUBLISHED[1], reuse), Models(_PUBLISHED[0], reuse), threads, rounds)
    if {"depth", "waits"} & {*parts}:
        models = Models(_PUBLISHED[1], reuse)
        ours = models.edgellm("int4", method)
        if "waits" in parts:
            time_waits(ours.path, threads)
        if "depth" in parts:
            peers = hold([*models.llama_cpp("Q4_0"), *models.genai(), *models.openvino()])
            compare_at_depth(ours, peers, models.original.model.context, threads)
    if "long" in parts:
        compare_lengths(threads, rounds)
    if "mlir" in parts:
        prompt = np.random.default_rng(0).integers(1000, size=main_length(lengths)).tolist()
        compare_engines(Models(_PUBLISHED[0], reuse), content, prompt, threads, rounds)
    if "int8" in parts:
        print(f"\n## {_PUBLISHED[1]}, INT8\n")
        models = Models(_PUBLISHED[1], reuse)
        ours, peers = models.edgellm("int8", "rtn"), hold(models.llama_cpp("Q8_0"))
        _speed(models, ours, peers, lengths, threads, rounds)
    for source in sources:
        if "speed" in parts or (source not in CONFIGS and {"drift", "plain-drift"} & {*parts}):
            print(f"\n## {source}\n")
            models = Models(source, reuse)
            if "speed" in parts:
                # Random weights give calibration nothing to find.
                ours = models.edgellm("int4", "rtn" if models.random else method)
                _speed(models, ours, hold(_int4_peers(models)), lengths, threads, rounds)
                time_wide_steps(ours, threads)
                time_sampling(ours, threads)
                time_long_run(ours, threads)
            for part in ("drift", "plain-drift"):
                if part in parts and not models.random:
                    _drift(models, content, threads, calibrated=part == "drift")


def _int4_peers(models: Models) -> list[Contender]:
    if "zaya" in models.name:  # which no peer has
        return []
    return [*models.llama_cpp_4_bit(), *models.genai(), *models.openvino()]


def _speed(
    models: Models,
    ours: Contender,
    peers: list[Contender],
    lengths: tuple[int, ...],
    threads: int,
    rounds: int,
) -> None:
    model = models.original.model
    room = model.context - 2 * NEW_TOKENS
    lengths = tuple(min(length, room) for length in lengths)
    prompt = np.random.default_rng(0).integers(model.vocab_size, size=max(lengths))
    compare_speed(ours, peers, prompt.tolist(), threads, rounds, lengths)


def _drift(models: Models, text: str, threads: int, *, calibrated: bool) -> None:
    if calibrated:
        peers = [models.llama_cpp_calibrated(kind) for kind in _CALIBRATED_KINDS]
        sizes = {peer.variant: peer.weight_bytes for peer in peers}
        ours = [models.edgellm("int4", "gptq", max_size=size) for size in (None, sizes["Q4_K_M"])]
        # The default must not win by being the larger.
        if ours[0].folder_bytes > sizes["IQ4_NL"] * 1.01:
            ours.insert(0, models.edgellm("int4", "gptq", max_size=sizes["IQ4_NL"]))
    else:
        ours = [models.edgellm(p, "rtn", kv) for p in ("int4", "int8") for kv in ("fp16", "int8")]
        peers = [*models.llama_cpp("Q4_0"), *models.llama_cpp("Q8_0")]
    reference = Reference(models.original.model, models.original.weights)
    cut = passages(edgellm.load(ours[0].path), text, _CHUNKS)
    divergences = compare_drift(ours + peers, reference, cut, threads)
    if calibrated:
        plot_drift(models.name, ours + peers, divergences)


main()
