"""`drift`."""

import math
from pathlib import Path
from typing import Any

import click

from edgellm import api
from edgellm.analysis.drift.passages import PASSAGE_TOKENS
from edgellm.analysis.drift.report import CAUSES, Drift, TaskDrift
from edgellm.bundle.folder import is_bundle, open_config
from edgellm.cli.options import engine_options, json_option, note, print_json, print_table
from edgellm.errors import EdgellmError

_PARTS_SHOWN = 5


@click.command()
@click.argument("bundle")
@click.option("--reference", metavar="SOURCE", help="[default: the bundle's own source]")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Text or chats, as plain text, JSONL, JSON or CSV.  [default: a built-in mix of prose, "
    "code and other languages]",
)
@click.option(
    "--chunks",
    type=click.IntRange(1, 100_000),
    default=16,
    show_default=True,
    help=f"How much to take from the start of the text, in units of {PASSAGE_TOKENS} tokens.",
)
@click.option(
    "--max-kl", type=click.FloatRange(0), metavar="X", help="Fail if the mean KL is above this."
)
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="X",
    help="Fail if the task's main metric, or the top-token agreement, is below this.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write a page with plots and the worst passages.",
)
@click.option(
    "--blame/--no-blame", default=True, show_default=True, help="Trace the drift to layers."
)
@engine_options
@json_option
def drift(
    bundle: str,
    text: Path | None,
    max_kl: float | None,
    min_agreement: float | None,
    html: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure how far BUNDLE's predictions are from the original model's in Torch, and why."""
    if max_kl is not None and math.isnan(max_kl):
        raise EdgellmError("--max-kl must be a number, such as 0.05.")
    if html:
        _check_page(html, Path(bundle).expanduser(), text)
    result = api.measure_drift(bundle, text=text, **options)
    if isinstance(result, TaskDrift):
        print_json(result) if as_json else _print_task_report(result)
    else:
        print_json(result) if as_json else _print_report(result)
    if html and isinstance(result, Drift):
        _write_page(result, html)
    if breaches := result.breaches(max_kl, min_agreement):
        raise EdgellmError(" ".join(breaches))


def _check_page(page: Path, bundle: Path, text: Path | None) -> None:
    if is_bundle(bundle) and (task := open_config(bundle)[0].task) != "text-generation":
        raise EdgellmError(
            f"The page is for text-generation, and this model is for {task}. Use --json."
        )
    if not page.parent.is_dir():
        raise EdgellmError(f"{page.parent} is not a folder. Make it, or change --html.")
    if page.resolve().parent == bundle.resolve() or (text and page.resolve() == text.resolve()):
        raise EdgellmError(f"{page} is the text, or is inside the bundle. Change --html.")


def _write_page(result: Drift, path: Path) -> None:
    from edgellm.analysis.drift.page import render

    try:
        path.write_text(render(result), "utf-8", errors="replace")
    except OSError as error:
        raise EdgellmError(f"Cannot write {path}: {error.strerror}. Change --html.") from error
    note(f"Wrote {path}")


def _print_task_report(result: TaskDrift) -> None:
    rows = {"Reference": result.reference, "Scored": f"{result.texts} texts, for {result.task}"}
    for name, value in result.figures.items():
        rows[name.replace("_", " ").capitalize().replace(" kl", " KL")] = f"{value:.6g}"
    print_table(rows)


def _print_report(result: Drift) -> None:
    scored = f"{result.tokens:,} tokens, the second halves of {result.passages_in_words}"
    rows = {"Reference": result.reference, "Scored": scored}
    for label, value, interval in result.summary():
        rows[label] = f"{value:<10} (95%: {interval})" if interval else value
    bands = (f"{band.first}-{band.last}: {band.mean_kl:.2g}" for band in result.by_position)
    rows["KL by position"] = ", ".join(bands)
    first = result.greedy[0]
    rows["Greedy text"] = (
        f"the same on all {len(result.greedy)} prompts"
        if first.bundle_token is None
        else f"first differs at token {first.same_tokens + 1}, after "
        f"{(first.prompt + first.same_text)[-40:]!r}: {first.bundle_token!r} for "
        f"{first.reference_token!r}"
    )
    print_table(rows | ({"Blame": f"none: {result.no_blame}"} if result.no_blame else {}))
    if not result.blame:
        return

    def row(name: str, cells: list[str]) -> None:
        titles = ("   Total", *CAUSES.values())
        aligned = (cell.rjust(len(title)) for cell, title in zip(cells, titles, strict=True))
        click.echo(f"{name:<12}  {'  '.join(aligned)}")

    click.echo()
    row("Blame, in KL", ["Total", *CAUSES.values()])
    groups = [(entry.part, [entry]) for entry in result.blame[:_PARTS_SHOWN]]
    for name, entries in (*groups, ("all parts", result.blame)):
        row(name, [f"{sum(getattr(e, key) for e in entries):.2g}" for key in ("total", *CAUSES)])
