"""`bench` and `drift`."""

from pathlib import Path

import click

from edgellm import api
from edgellm.cli.options import engine_options, json_option, print_json, print_table
from edgellm.drift.passages import PASSAGE_TOKENS, read_text_file
from edgellm.runtime.speed import measure_speed


@click.command()
@click.argument("bundle")
@click.option("--prompt-tokens", type=click.IntRange(1), default=512, show_default=True)
@click.option("--new-tokens", type=click.IntRange(1), default=64, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@engine_options
@json_option
def bench(
    bundle: str,
    prompt_tokens: int,
    new_tokens: int,
    rounds: int,
    provider: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Time BUNDLE's prefill, and its decode after that prompt."""
    speed = measure_speed(api.load(bundle, provider, threads), prompt_tokens, new_tokens, rounds)
    if as_json:
        return print_json(speed)
    kernels = "native kernels" if speed.native_kernels else "no native kernels"
    print_table(
        {
            "Engine": f"{speed.provider}, {speed.threads} threads, {kernels}",
            "Prefill": f"{speed.prefill_tokens_per_second:,.1f} tokens/s over {prompt_tokens:,}",
            "Decode": f"{speed.decode_tokens_per_second:,.1f} tokens/s over {new_tokens:,} more",
            "Peak memory": f"{speed.peak_memory_bytes / 1e6:,.0f} MB",
        }
    )


@click.command()
@click.argument("bundle")
@click.option("--reference", metavar="SOURCE", help="[default: the bundle's own source]")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A UTF-8 text file.  [default: a built-in mix of prose, code and other languages]",
)
@click.option(
    "--chunks",
    type=click.IntRange(1, 100_000),
    default=16,
    show_default=True,
    help=f"The most passages of {PASSAGE_TOKENS} tokens to take from the start of the text.",
)
@engine_options
@json_option
def drift(
    bundle: str,
    reference: str | None,
    text: Path | None,
    chunks: int,
    provider: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Measure how far BUNDLE's predictions are from the original model's in Torch."""
    content = read_text_file(text, chunks) if text else None
    result = api.measure_drift(
        bundle, reference, content, chunks=chunks, provider=provider, threads=threads
    )
    if as_json:
        return print_json(result)
    print_table(
        {
            "Reference": result.reference,
            "Scored": f"{result.tokens:,} tokens, the second halves of {result.passages} passages",
            "Mean KL": f"{result.mean_kl:.4g} nats",
            "Same top token": f"{result.same_top_token:.1%}",
            "Perplexity": f"{result.perplexity:.3f} (reference {result.reference_perplexity:.3f})",
        }
    )
