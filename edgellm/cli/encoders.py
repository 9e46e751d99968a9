"""`embed`, `rerank` and `classify`."""

import re
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import click
import msgspec

from edgellm.cli.loading import load_model, model_options
from edgellm.cli.options import combined, json_option, print_json
from edgellm.errors import EdgellmError
from edgellm.runtime.model import Model
from edgellm.text_files import read_text

_MAX_CHARACTERS = 256 << 20
_MAX_TEXTS = 1_000_000
_STRIPPED_LINE = re.compile(r"\S(?:.*\S)?")
_RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv"}
_SEPARATORS = str.maketrans("\t\n\r", "   ")

_shared_options = combined(
    click.option(
        "--file",
        type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
        help="A UTF-8 file with a text on each line.  [default: stdin, if no text is given]",
    ),
    click.option("--truncate", is_flag=True, help="Cut a text that is too long, and go on."),
    model_options,
    json_option,
)
_prompt_option = click.option(
    "--prompt-name", metavar="NAME", help="One of the model's prompts, such as query."
)


def _load(texts: tuple[str, ...], file: Path | None, **rest: Any) -> tuple[list[str], Model]:
    """The texts first, so that bad input is refused before any export."""
    return _texts(texts, file), load_model(**rest)


def _texts(given: tuple[str, ...], file: Path | None) -> list[str]:
    if sys.stdout is None:
        raise EdgellmError("Stdout is closed, so the results would be lost. Send it to a file.")
    if given and file:
        raise click.UsageError("Give texts or --file, and not both.")
    if given:
        return list(given)
    if file and file.suffix.lower() in _RECORD_SUFFIXES:
        raise EdgellmError(
            f"{file} is named as a file of records, and their syntax would be read as text. Give "
            "one text on each line, as `jq -r .text` writes them, or pipe the file in to take its "
            "lines as they are."
        )
    from_stdin = file in (None, Path("-"))
    if from_stdin and (sys.stdin is None or (not file and sys.stdin.isatty())):
        raise click.UsageError("Give some texts, or --file, or pipe them in.")
    content = read_text(file if file and not from_stdin else sys.stdin.buffer, _MAX_CHARACTERS + 1)
    if len(content) > _MAX_CHARACTERS:
        raise EdgellmError(f"The input has over {_MAX_CHARACTERS:,} characters. Split it.")
    lines = [line[0] for line in islice(_STRIPPED_LINE.finditer(content), _MAX_TEXTS + 1)]
    if len(lines) > _MAX_TEXTS:
        raise EdgellmError(f"The input has over {_MAX_TEXTS:,} texts. Split it.")
    if not lines:
        raise EdgellmError("The input has no text. Put one text on each line.")
    return lines


def _print_rows(rows: Iterable[Iterable[str]]) -> None:
    """One line for each, with tabs between its fields, whatever the users' texts hold."""
    for fields in rows:
        click.echo("\t".join(field.translate(_SEPARATORS) for field in fields) or "-")


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1)
@_prompt_option
@_shared_options
def embed(prompt_name: str | None, truncate: bool, as_json: bool, **rest: Any) -> None:
    """Print an embedding of each of TEXTS, as a line of numbers."""
    lines, model = _load(**rest)
    vectors = model.embed(lines, prompt_name=prompt_name, truncate=truncate)
    if not as_json:
        return _print_rows([" ".join(map(str, vector))] for vector in vectors)
    # Row by row, since Python's floats take eight times the memory of the array.
    for index, (text, vector) in enumerate(zip(lines, vectors, strict=True)):
        row = msgspec.json.encode({"text": text, "embedding": vector.tolist()})
        click.echo((b"," if index else b"[") + row, nl=False)
    click.echo(b"]")


@click.command()
@click.argument("model")
@click.argument("query")
@click.argument("texts", metavar="[PASSAGES]...", nargs=-1)
@_prompt_option
@_shared_options
def rerank(query: str, prompt_name: str | None, truncate: bool, as_json: bool, **rest: Any) -> None:
    """Score PASSAGES for QUERY, and print them best first."""
    lines, model = _load(**rest)
    scores = model.rerank(query, lines, prompt_name=prompt_name, truncate=truncate).tolist()
    order = sorted(range(len(lines)), key=lambda index: -scores[index])
    if as_json:
        return print_json([{"index": i, "score": scores[i], "text": lines[i]} for i in order])
    _print_rows([f"{scores[index]:.4f}", lines[index]] for index in order)


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1)
@click.option("--question", metavar="TEXT", help="Find its answer in each text.")
@_shared_options
def classify(question: str | None, truncate: bool, as_json: bool, **rest: Any) -> None:
    """Print what MODEL finds in each of TEXTS: labels, entities, an answer or masked words."""
    lines, model = _load(**rest)
    results: list[Any]
    if question is not None:
        results = [model.answer(question, text) for text in lines]
        rows = ([answer.text, f"{answer.score:.4f}"] for answer in results)
    elif model.manifest.task == "fill-mask":
        results = model.fill(lines, truncate=truncate)
        rows = (list(map(_scored, masks)) for masks in results)
    elif model.manifest.task == "token-classification":
        results = list(model.classify(lines, truncate=truncate))
        rows = ([f"{entity.label}: {entity.text}" for entity in found] for found in results)
    else:
        results = list(model.classify(lines, truncate=truncate))
        rows = ([_scored(labels[:5])] for labels in results)
    print_json(results) if as_json else _print_rows(rows)


def _scored(labels: list[Any]) -> str:
    return ", ".join(f"{label.label} {label.score:.4f}" for label in labels)
