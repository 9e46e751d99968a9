"""`bench`."""

import click

from edgellm import api
from edgellm.cli.options import engine_options, json_option, print_json, print_table
from edgellm.runtime.speed import measure_speed


@click.command()
@click.argument("bundle")
@click.option("--prompt-tokens", type=click.IntRange(1), default=512, show_default=True)
@click.option("--new-tokens", type=click.IntRange(1), default=64, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@engine_options
@json_option
def bench(bundle: str, provider: str, threads: int | None, as_json: bool, **counts: int) -> None:
    """Time BUNDLE's prefill, and its decode after that prompt."""
    speed = measure_speed(api.load(bundle, provider, threads), **counts)
    if as_json:
        return print_json(speed)
    kernels = f"{speed.kernels} kernels" if speed.kernels else "no native kernels"
    prefill = f"{speed.prefill_tokens_per_second:,.1f} tokens/s over {speed.prompt_tokens:,}"
    decode = f"{speed.decode_tokens_per_second:,.1f} tokens/s over {speed.new_tokens:,} more"
    print_table(
        {
            "Engine": f"{speed.engine}, {speed.provider}, {speed.threads} threads, {kernels}",
            "Prefill": prefill,
            "Decode": decode if speed.new_tokens else "none, in an encoder",
            "Peak memory": f"{speed.peak_memory_bytes / 1e6:,.0f} MB",
        }
    )
