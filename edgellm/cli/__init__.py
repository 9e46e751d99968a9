"""The `edgellm` command. Each subcommand parses, calls and prints."""

import io
import sys
from typing import Any

import click

from edgellm.cli.bench import bench
from edgellm.cli.convert import export, quantize, trust
from edgellm.cli.devices import doctor, plan
from edgellm.cli.drift import drift
from edgellm.cli.encoders import classify, embed, rerank
from edgellm.cli.generate import chat, run
from edgellm.cli.inspect import inspect
from edgellm.cli.serve import serve
from edgellm.errors import EdgellmError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly when a pipe's reader has left
            raise
        except (EdgellmError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        export,
        quantize,
        run,
        chat,
        embed,
        rerank,
        classify,
        serve,
        bench,
        drift,
        inspect,
        plan,
        doctor,
        trust,
    ],
)
@click.version_option(package_name="edgellm")
def main() -> None:
    """Export, quantize and run Hugging Face language models, and measure their drift."""
    # Bad input then meets our own check, and a reply survives a terminal that lacks a character.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
