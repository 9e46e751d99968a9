"""Every contender's drift from one Torch reference, on the same tokens."""

import json
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.peers.contenders import WORK, Contender, peer_python
from edgellm.analysis.drift.metrics import Scores, figures, intervals, score
from edgellm.analysis.drift.passages import PASSAGE_TOKENS, first_scored
from edgellm.models.reference.runner import Reference
from edgellm.progress import progress


def compare_drift(
    contenders: list[Contender], reference: Reference, passages: list[list[int]], threads: int
) -> list[float]:
    """Prints a table, and returns each one's mean KL."""
    jobs = [(passage[:-1], first_scored(passage)) for passage in passages]
    scores: list[list[Scores]] = [[] for _ in contenders]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=WORK)))
        bar = stack.enter_context(progress("Drift", len(contenders) + len(passages), "run"))
        files = []
        for index, contender in enumerate(contenders):
            output = folder / str(index)
            contender.run(
                passages=jobs,
                output=str(output),
                threads=threads,
                context=PASSAGE_TOKENS,
                settings={"logits_all": True} if contender.engine == "llama.cpp" else {},
            )
            files.append(stack.enter_context(output.open("rb")))
            bar.update()
        for passage, (inputs, first) in zip(passages, jobs, strict=True):
            expected = reference.logits(inputs, first=first).numpy()
            for passage_scores, file in zip(scores, files, strict=True):
                passage_scores.append(score(np.load(file), expected, passage[first + 1 :]))
            bar.update()

    found = [figures(passage_scores) for passage_scores in scores]
    tokens, float_perplexity = sum(map(len, scores[0])), found[0]["reference_perplexity"]
    print(f"\nDrift over {tokens:,} tokens; Torch's perplexity is {float_perplexity:.2f}\n")
    print("| Engine | Size, MB | Mean KL | 95% interval | Same top token | Perplexity |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for contender, passage_scores, row in zip(contenders, scores, found, strict=True):
        interval = " to ".join(
            f"{bound:.4f}" for bound in intervals(passage_scores).get("mean_kl", ())
        )
        print(
            f"| {contender.label} | {contender.folder_bytes / 1e6:,.1f} | {row['mean_kl']:.4f} | "
            f"{interval} | {row['same_top_token']:.1%} | {row['perplexity']:.2f} |"
        )
    return [row["mean_kl"] for row in found]


def plot_drift(model: str, contenders: list[Contender], divergences: list[float]) -> None:
    """Adds this model's panel to those of earlier runs."""
    names = {"INT4": "default"} | {
        c.variant: c.variant for c in contenders if c.engine != "edgellm"
    }
    points = [
        (c.engine, c.folder_bytes / 1e6, kl, names.get(c.variant, ""))
        for c, kl in zip(contenders, divergences, strict=True)
    ]
    (WORK / f"drift-{model}.json").write_text(json.dumps({"model": model, "points": points}))
    plot = WORK / "size-and-drift.svg"
    peer_python("-m", "benchmarks.plot", plot, *sorted(WORK.glob("drift-*.json")))
    print(f"\nThe plot is {plot}")
