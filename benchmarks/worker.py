"""One engine's turn, in a process of its own: a job as JSON on stdin, its result on stdout."""

import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, Engine

SHORT_PROMPT = 8


def decode_rate(engine: Engine, tokens: int) -> float:
    started = time.perf_counter()
    for _ in range(tokens):
        engine.decode()
    return tokens / (time.perf_counter() - started)


def time_engine(engine: Engine, prompt: list[int], new_tokens: int) -> dict[str, float]:
    # Untimed, so that weights are paged in and every buffer has its size.
    engine.prefill(prompt)
    decode_rate(engine, 4)

    engine.prefill(prompt[:SHORT_PROMPT])
    decode = decode_rate(engine, new_tokens)
    started = time.perf_counter()
    engine.prefill(prompt)
    prefill = len(prompt) / (time.perf_counter() - started)
    long_decode = decode_rate(engine, new_tokens)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return {"prefill": prefill, "decode": decode, "long_decode": long_decode, "peak_bytes": peak}


def time_at_depth(engine: Engine, prompt: list[int], new_tokens: int) -> dict[str, float]:
    """The median of three short turns after one long prompt, which is too slow to read twice."""
    engine.prefill(prompt)
    decode_rate(engine, 4)
    return {"decode": median(decode_rate(engine, new_tokens // 3) for _ in range(3))}


def main(job: dict[str, Any]) -> dict[str, float]:
    engine = ENGINES[job["engine"]](job["path"], job["threads"], job["context"], **job["settings"])
    if "prompts" in job:
        engine.rate_together(job["prompts"], 4)
        return {"together": engine.rate_together(job["prompts"], job["new_tokens"])}
    if job.get("deep"):
        return time_at_depth(engine, job["prompt"], job["new_tokens"])
    if "passages" not in job:
        return time_engine(engine, job["prompt"], job["new_tokens"])
    with Path(job["output"]).open("wb") as file:
        for passage, first in job["passages"]:
            np.save(file, engine.all_logits(passage)[first:])
    return {}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
