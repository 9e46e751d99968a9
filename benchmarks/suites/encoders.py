"""An INT8 embedder and an INT8 encoder-decoder, beside Optimum's."""

import json
import re
import sys
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import edgellm
from benchmarks.machine import describe_machine, kernel_set
from benchmarks.peers.contenders import ROOT, WORK, call
from edgellm.checkpoints.files import locate

EMBEDDER, WRITER = "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"
_TEXTS, _PROMPTS, _NEW_TOKENS = 256, 8, 48
_REACH = 0.85

Jobs = dict[str, dict[str, Any]]


def _run(job: dict[str, Any]) -> dict[str, Any]:
    path = (
        f"PYTHONPATH={ROOT / 'build' / 'optimum'}" if job["engine"] == "optimum" else "PYTHONPATH="
    )
    command = ("env", path, sys.executable, "-m", "benchmarks.peers.encoder_worker")
    return json.loads(call(*command, stdin=json.dumps(job)).splitlines()[-1])


def _race(source: str, variants: Jobs, rounds: int, **job: Any) -> dict[str, tuple[float, Any]]:
    """Each contender's median seconds and its results. A peer far behind is timed only once."""
    folder = WORK / source.rpartition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    ours = edgellm.export(source, folder / "int8", "int8").path
    print(f"\n{describe_machine(kernel_set(Path(ours)))}")
    jobs: Jobs = {"edgellm INT8": {"engine": "edgellm", "path": ours}}
    for label, settings in variants.items():
        path = folder / f"optimum-{settings['optimized']}-{settings['signed']}"
        jobs[label] = settings | {"engine": "optimum", "path": str(path)}
    runs: dict[str, list[dict[str, Any]]] = {label: [] for label in jobs}
    running = list(jobs)
    for number in range(rounds):
        for label in reversed(running) if number % 2 else running:
            runs[label].append(_run(jobs[label] | job | {"source": str(locate(source).folder)}))
        best = {label: min(run["seconds"] for run in runs[label]) for label in variants}
        running = ["edgellm INT8", *(k for k in best if min(best.values()) > _REACH * best[k])]
    return {
        k: (median(r["seconds"] for r in rounds), rounds[0]["results"])
        for k, rounds in runs.items()
    }


def _print(found: dict[str, tuple[float, Any]], count: int, titles: str, quality: Any) -> None:
    print(f"\n| Engine | {titles} |\n| --- | ---: | ---: |")
    for label, (seconds, results) in found.items():
        print(f"| {label} | {count / seconds:,.1f} | {quality(results)} |")
    ours, *peers = (seconds for seconds, _ in found.values())
    print(f"| edgellm / the fastest peer | {min(peers) / ours:.2f} | |", flush=True)


def _variants(option: str, label: str) -> Jobs:
    """Each kind of weights, with and without one option."""
    plain = {"optimized": False, "stop_spinning": False}
    kinds = {"unsigned 8 bits": False, "signed 7 bits": True}
    return {
        f"Optimum, {kind}{f', {label}' * on}": plain | {"signed": signed, option: on}
        for kind, signed in kinds.items()
        for on in (False, True)
    }


def compare_encoders(text: str, threads: int, rounds: int) -> None:
    words, rng = re.findall(r"\S+", text), np.random.default_rng(0)

    def stretch(length: int) -> str:
        start = int(rng.integers(len(words) - length))
        return " ".join(words[start : start + length])

    floats = edgellm.load(edgellm.export(EMBEDDER, WORK / "embedder-fp32"))
    # From a short query to a long passage, evenly on a log scale.
    texts = [
        stretch(int(length)) for length in np.geomspace(4, 160, _TEXTS)[rng.permutation(_TEXTS)]
    ]
    texts = [text for text in texts if len(floats.text.encode(text)) <= 256]
    exact, tokens = floats.embed(texts), sum(len(floats.text.encode(text)) for text in texts)
    del floats
    print(f"\n## {EMBEDDER}: {len(texts)} texts, {tokens:,} tokens")
    found = _race(
        EMBEDDER,
        _variants("optimized", "O2"),
        rounds,
        batches=[1, 8, 32],
        texts=texts,
        threads=threads,
    )
    _print(found, len(texts), "Texts/s | Mean cosine", lambda v: f"{(exact * v).sum(1).mean():.5f}")

    prompts = [
        f"Translate to German: {stretch(length)}" for length in range(12, 12 + 8 * _PROMPTS, 8)
    ]
    floats = edgellm.load(edgellm.export(WRITER, WORK / "writer-fp32"))
    replies = [
        "".join(floats.generate(prompt, max_tokens=_NEW_TOKENS, min_tokens=_NEW_TOKENS))
        for prompt in prompts
    ]
    del floats
    print(f"\n## {WRITER}: {_PROMPTS} prompts, {_NEW_TOKENS} greedy tokens each")
    variants = _variants("stop_spinning", "no idle spinning")
    found = _race(WRITER, variants, rounds, texts=prompts, threads=threads, new_tokens=_NEW_TOKENS)

    def same(texts: list[str]) -> str:
        count = sum(a.split() == b.split() for a, b in zip(texts, replies, strict=True))
        return f"{count} of {_PROMPTS}"

    _print(found, _PROMPTS * _NEW_TOKENS, "Tokens/s | Replies as in fp32", same)
