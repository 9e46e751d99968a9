"""One engine's turn, in a process of its own: a job as JSON on stdin, its result on stdout."""

import json
import sys
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.peers.engines import ENGINES, Engine

SHORT_PROMPT = 8
WARM_UP = 512
# A prompt of up to this many tokens is over too soon for one timing to count.
_BRIEF, _BRIEF_TURNS = 64, 7


class Prompts:
    """Stretches of one text, the same for every engine."""

    def __init__(self, ids: list[int]) -> None:
        self._ids, self._start = ids, 0
        self._first_tokens = count(100)  # past the special tokens

    def take(self, length: int) -> list[int]:
        """Each has a first token of its own, so that no prefix cache can help."""
        rest = np.take(self._ids, range(self._start, self._start + length - 1), mode="wrap")
        self._start += length
        return [next(self._first_tokens), *rest.tolist()]


def _rate(steps: list[float]) -> float:
    return len(steps) / sum(steps)


def _prefill_rate(engine: Engine, prompts: Prompts, length: int) -> float:
    turns = _BRIEF_TURNS if length <= _BRIEF else 1
    return length / median(engine.turn(prompts.take(length), 0).prefill for _ in range(turns))


def time_engine(
    engine: Engine, prompt: list[int], shorter: list[int], new_tokens: int
) -> dict[str, float]:
    prompts, length = Prompts(prompt), len(prompt)
    # Untimed, so that weights are paged in and every buffer has its size.
    engine.turn(prompts.take(length), 4)

    found = {"decode": _rate(engine.turn(prompts.take(SHORT_PROMPT), new_tokens).steps)}
    turn = engine.turn(prompts.take(length), new_tokens)
    found |= {f"prefill {length}": length / turn.prefill, "long_decode": _rate(turn.steps)}
    for size in [*shorter, length] if length <= _BRIEF else shorter:
        found[f"prefill {size}"] = _prefill_rate(engine, prompts, size)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return found | {"peak_bytes": peak}


def time_long_prompt(engine: Engine, prompt: list[int]) -> dict[str, float]:
    prompts, length = Prompts(prompt), len(prompt)
    engine.turn(prompts.take(WARM_UP), 0)
    return {f"prefill {length}": _prefill_rate(engine, prompts, length)}


def time_at_depth(engine: Engine, prompt: list[int], new_tokens: int) -> dict[str, float]:
    """The median of three short turns after one long prompt, which is too slow to read twice."""
    third = new_tokens // 3
    steps = engine.turn(prompt, 4 + 3 * third).steps[4:]
    return {"decode": median(_rate(steps[at : at + third]) for at in range(0, len(steps), third))}


def main(job: dict[str, Any]) -> dict[str, float]:
    engine = ENGINES[job["engine"]](job["path"], job["threads"], job["context"], **job["settings"])
    if "prompts" in job:
        engine.rate_together(job["prompts"], 4)
        return {"together": engine.rate_together(job["prompts"], job["new_tokens"])}
    if job.get("deep"):
        return time_at_depth(engine, job["prompt"], job["new_tokens"])
    if job.get("long"):
        return time_long_prompt(engine, job["prompt"])
    if "passages" not in job:
        return time_engine(engine, job["prompt"], job.get("shorter", []), job["new_tokens"])
    with Path(job["output"]).open("wb") as file:
        for passage, first in job["passages"]:
            np.save(file, engine.all_logits(passage)[first:])
    return {}


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
