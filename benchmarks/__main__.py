"""`make bench`."""

from pathlib import Path

import click
import numpy as np

import edgellm
from benchmarks.contenders import Models
from benchmarks.kernels import compare_kernels
from benchmarks.quality import compare_drift
from benchmarks.random_checkpoints import CONFIGS
from benchmarks.speed import compare_speed, time_long_run, time_sampling
from edgellm.drift.passages import default_text, passages, read_text_file
from edgellm.models.reference import Reference

_CHUNKS = 16
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@click.command()
@click.option(
    "--model",
    "sources",
    multiple=True,
    default=["HuggingFaceTB/SmolLM2-360M-Instruct", _GRANITE, *CONFIGS],
    show_default=True,
)
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=5, show_default=True)
@click.option("--prompt-tokens", default=512, show_default=True)
@click.option("--text", type=click.Path(exists=True, path_type=Path), help="The text for drift.")
@click.option("--only", type=click.Choice(["speed", "drift", "kernels"]))
def main(
    sources: tuple[str, ...],
    threads: int,
    rounds: int,
    prompt_tokens: int,
    text: Path | None,
    only: str | None,
) -> None:
    """Run edgellm beside llama.cpp and onnxruntime-genai, and print Markdown tables."""
    if only in {None, "kernels"}:
        compare_kernels(threads, rounds)
    for source in () if only == "kernels" else sources:
        if only == "drift" and source in CONFIGS:
            continue
        print(f"\n## {source}\n")
        models = Models(source)
        original, int4 = models.original, models.edgellm("int4")
        if only != "drift":
            peers = [*models.llama_cpp_4_bit(), *models.genai()]
            prompt = np.random.default_rng(0).integers(
                original.model.vocab_size, size=prompt_tokens
            )
            compare_speed(int4, peers, prompt.tolist(), threads, rounds)
            time_sampling(int4, threads)
            time_long_run(int4, threads)
        if only != "speed" and not models.random:
            content = read_text_file(text, _CHUNKS) if text else default_text()
            contenders = [int4, models.edgellm("int4", "int8"), *models.llama_cpp("Q4_0")]
            contenders += [models.edgellm("int8"), models.edgellm("int8", "int8")]
            compare_drift(
                contenders + models.llama_cpp("Q8_0"),
                Reference(original.model, original.weights),
                passages(edgellm.load(int4.path), content, _CHUNKS),
                threads,
            )


main()
