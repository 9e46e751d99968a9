"""The `edgellm` command. Each subcommand parses, calls and prints."""

import io
import sys
from typing import Any

import click

from edgellm.cli import bench, convert, devices, drift, encoders, generate, inspect, serve
from edgellm.errors import EdgellmError

_MODULES = (bench, convert, devices, drift, encoders, generate, inspect, serve)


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
    commands=[x for module in _MODULES for x in vars(module).values() if type(x) is click.Command],
)
@click.version_option(package_name="edgellm")
def main() -> None:
    """Export, quantize and run Hugging Face language models, and measure their drift."""
    # Bad input then meets our own check, and a reply survives a terminal that lacks a character.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
