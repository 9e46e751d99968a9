"""`plan` and `doctor`."""

from typing import TYPE_CHECKING, Any

import click

from edgellm import api
from edgellm.bundle.state import KvPrecision
from edgellm.cli.options import choice_option, json_option, print_json, print_table
from edgellm.errors import EdgellmError

if TYPE_CHECKING:
    from edgellm.analysis.plan import Plan

_SIZES = ("weights", "state", "scratch", "runtime", "total")


@click.command()
@click.argument("model")
@click.option(
    "--device",
    metavar="NAME",
    default="auto",
    show_default=True,
    help="A profile such as jetson-orin-nano, a profile's JSON file, or auto for this machine.",
)
@click.option("--context", type=click.IntRange(1), help="Tokens.  [default: up to 4,096]")
@choice_option("--kv-cache", KvPrecision, "As for `export`.")
@json_option
def plan(as_json: bool, **arguments: Any) -> None:
    """Say whether MODEL fits a device, fetching no weights. Fails if no precision does.

    MODEL is a hub id, a checkpoint folder, a config.json or a bundle.
    """
    result = api.plan(**arguments)
    (print_json if as_json else _print_plan)(result)
    if not result.best:
        least = result.options[-1]
        way_out = "Choose a smaller model."
        if least.longest_context:
            way_out = f"It fits with --context {least.longest_context}."
        raise EdgellmError(
            f"Nothing fits: {least.precision} needs {least.total:,} bytes, and {result.device} has "
            f"{result.memory:,}. {way_out}"
        )


def _print_plan(result: "Plan") -> None:
    shared = ", shared by the CPU and the GPU" if result.shared_memory else ""
    device = f"{result.device} ({result.provider}), {result.memory / 1e6:,.0f} MB{shared}"
    print_table({"Model": f"{result.model_type}, at {result.context:,} tokens", "Device": device})
    sizes = (f"{size.title():>8}" for size in _SIZES)
    titles = ("Precision", *sizes, "Fits", "Longest context", "Tokens/s")
    click.echo("\n" + "  ".join(titles))
    for option in result.options:
        cells = (
            option.precision,
            *(f"{getattr(option, size) / 1e6:,.0f}" for size in _SIZES),
            "yes" if option.fits else "no",
            f"{option.longest_context:,}",
            f"{option.decode_ceiling:,.1f}" if option.decode_ceiling else "-",
        )
        click.echo("  ".join(c.rjust(len(title)) for c, title in zip(cells, titles, strict=True)))
    speed = "The profile gives no bandwidth, so there is no estimate of speed."
    if result.bandwidth:
        speed = f"Tokens/s is an estimate: the most that {result.bandwidth / 1e9:.0f} GB/s allows."
    click.echo(f"\nSizes are in MB. {speed}")
    if result.best:
        click.echo(f"The closest to the original that fits is {result.best}.")


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Run real kernels on each provider, and name the repair for what fails."""
    from edgellm.doctor.checks import examine

    findings = examine()
    if as_json:
        print_json(findings)
    else:
        print_table({found.subject: f"{found.status:<6}  {found.detail}" for found in findings})
    if faults := [finding.subject for finding in findings if finding.status == "fault"]:
        raise EdgellmError(f"To repair: {', '.join(faults)}.")
