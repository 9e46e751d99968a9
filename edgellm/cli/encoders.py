"""`embed`, `rerank` and `classify`."""

import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from edgellm import api
from edgellm.bundle.manifest import Precision
from edgellm.cli.cache import bundle_for, precision_option
from edgellm.cli.options import combined, engine_options, json_option, print_json
from edgellm.errors import EdgellmError
from edgellm.runtime.model import Model
from edgellm.text_files import read_text

_MOST_CHARACTERS = 256 << 20

_shared_options = combined(
    click.option(
        "--file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="A UTF-8 file with a text on each line.  [default: stdin, if no text is given]",
    ),
    click.option("--truncate", is_flag=True, help="Cut a text that is too long, and go on."),
    precision_option,
    engine_options,
    json_option,
)


def _load(model: str, precision: Precision | None, provider: str, threads: int | None) -> Model:
    return api.load(bundle_for(model, precision, provider), provider, threads)


def _texts(given: tuple[str, ...], file: Path | None) -> list[str]:
    if given and file:
        raise click.UsageError("Give texts or --file, and not both.")
    if given:
        return list(given)
    if not file and sys.stdin.isatty():
        raise click.UsageError("Give some texts, or --file, or pipe them in.")
    content = read_text(file or sys.stdin.buffer, _MOST_CHARACTERS + 1)
    if len(content) > _MOST_CHARACTERS:
        raise EdgellmError(f"The input has over {_MOST_CHARACTERS:,} characters. Split it.")
    if not (lines := [line.strip() for line in content.split("\n") if line.strip()]):
        raise EdgellmError("The input has no text. Put one text on each line.")
    return lines


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1)
@click.option("--prompt-name", metavar="NAME", help="One of the model's prompts, such as query.")
@_shared_options
def embed(
    model: str,
    texts: tuple[str, ...],
    prompt_name: str | None,
    file: Path | None,
    truncate: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Print an embedding of each of TEXTS, as a line of numbers."""
    own = _texts(texts, file)
    vectors = _load(model, **options).embed(own, prompt_name=prompt_name, truncate=truncate)
    if as_json:
        rows = [{"text": t, "embedding": v.tolist()} for t, v in zip(own, vectors, strict=True)]
        return click.echo(msgspec.json.encode(rows))
    for vector in vectors:
        click.echo(" ".join(map(str, vector)))


@click.command()
@click.argument("model")
@click.argument("query")
@click.argument("passages", nargs=-1)
@_shared_options
def rerank(
    model: str,
    query: str,
    passages: tuple[str, ...],
    file: Path | None,
    truncate: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Score PASSAGES for QUERY, and print them best first."""
    own = _texts(passages, file)
    scores = _load(model, **options).rerank(query, own, truncate=truncate).tolist()
    order = sorted(range(len(own)), key=lambda index: -scores[index])
    if as_json:
        return print_json([{"index": i, "score": scores[i], "text": own[i]} for i in order])
    for index in order:
        click.echo(f"{scores[index]:.4f}\t{own[index]}")


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1)
@click.option("--question", metavar="TEXT", help="Find its answer in each text.")
@_shared_options
def classify(
    model: str,
    texts: tuple[str, ...],
    question: str | None,
    file: Path | None,
    truncate: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Print what MODEL finds in each of TEXTS: labels, entities, an answer or masked words."""
    own, loaded = _texts(texts, file), _load(model, **options)
    results: list[Any]
    if question is not None:
        results = [loaded.answer(question, text) for text in own]
        lines = [f"{answer.text}\t{answer.score:.4f}" for answer in results]
    elif loaded.manifest.task == "fill-mask":
        results = loaded.fill(own, truncate=truncate)
        lines = ["\t".join(_scored(guesses) for guesses in masks) for masks in results]
    elif loaded.manifest.task == "token-classification":
        results = list(loaded.classify(own, truncate=truncate))
        lines = ["\t".join(f"{e.label}: {e.text}" for e in found) or "-" for found in results]
    else:
        results = list(loaded.classify(own, truncate=truncate))
        lines = [_scored(labels[:5]) for labels in results]
    print_json(results) if as_json else click.echo("\n".join(lines))


def _scored(labels: list[Any]) -> str:
    return ", ".join(f"{label.label} {label.score:.4f}" for label in labels)
