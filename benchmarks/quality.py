"""Every contender's drift from one Torch reference, on the same tokens."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.contenders import WORK, Contender
from edgellm.drift.metrics import Totals, perplexity
from edgellm.drift.passages import PASSAGE_TOKENS, first_scored
from edgellm.models.reference import Reference
from edgellm.progress import progress


def compare_drift(
    contenders: list[Contender], reference: Reference, passages: list[list[int]], threads: int
) -> None:
    jobs = [(passage[:-1], first_scored(passage)) for passage in passages]
    totals = [Totals() for _ in contenders]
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
            for total, file in zip(totals, files, strict=True):
                total.add(np.load(file), expected, passage[first + 1 :])
            bar.update()

    tokens = totals[0].tokens
    float_perplexity = perplexity(totals[0].reference_loss, tokens)
    print(f"\nDrift over {tokens:,} tokens; Torch's perplexity is {float_perplexity:.2f}\n")
    print("| Engine | Weights, MB | Mean KL | Same top token | Perplexity |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for contender, total in zip(contenders, totals, strict=True):
        print(
            f"| {contender.label} | {contender.weight_bytes / 1e6:,.0f} | "
            f"{total.kl / tokens:.4f} | "
            f"{total.same_top_token / tokens:.1%} | {perplexity(total.loss, tokens):.2f} |"
        )
