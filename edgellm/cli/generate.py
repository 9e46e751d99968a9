"""`run` and `chat`."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from msgspec import inspect

from edgellm.cli.loading import draft_option, load_model, model_options
from edgellm.cli.options import combined, json_option, note, print_json
from edgellm.errors import EdgellmError, summary
from edgellm.progress import progress
from edgellm.runtime.generation import Generation
from edgellm.runtime.model import Model
from edgellm.runtime.sampling.params import SamplingParams
from edgellm.text_files import read_text

_FILE = click.Path(dir_okay=False, path_type=Path)
_MAX_GRAMMAR_CHARACTERS = _MAX_LINE_CHARACTERS = 4 << 20
_PARAMS: Any = inspect.type_info(SamplingParams)
_OPTION_TYPES = {field.name: field.type for field in _PARAMS.fields}


def _number_option(name: str, help_text: str) -> Callable[[Any], Any]:
    """With the type and the range that `SamplingParams` gives it."""
    kind: Any = _OPTION_TYPES[name]
    kind = getattr(kind, "types", [kind])[0]  # of a union, the member before None
    interval = click.IntRange if type(kind) is inspect.IntType else click.FloatRange
    limits = interval(kind.ge if kind.gt is None else kind.gt, kind.le, kind.gt is not None)
    return click.option(f"--{name.replace('_', '-')}", type=limits, help=help_text)


_shared_options = combined(
    click.option("--system", metavar="TEXT", help="A system message."),
    _number_option("max_tokens", "The most tokens in a reply."),
    _number_option("min_tokens", "The fewest tokens in a reply."),
    _number_option("num_beams", "1 is no beam search."),
    _number_option("temperature", "0 is greedy."),
    _number_option("top_k", "0 is off."),
    _number_option("top_p", "1 is off."),
    _number_option("min_p", "0 is off."),
    _number_option("repetition_penalty", "1 is off."),
    _number_option("seed", "Makes sampling repeatable."),
    click.option("--stop", multiple=True, metavar="TEXT", help="End at this text. Repeatable."),
    click.option("--json-schema", type=_FILE, help="A JSON Schema that each reply will meet."),
    click.option("--regex", metavar="PATTERN", help="A pattern that each whole reply will match."),
    click.option("--grammar", type=_FILE, help="A Lark or GBNF grammar for each reply."),
    click.option("--speculate/--no-speculate", default=None, help="Speculative decoding."),
    draft_option,
    model_options,
)


@click.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@_shared_options
@json_option
def run(
    model: str, prompt: str, raw: bool, system: str | None, as_json: bool, **options: Any
) -> None:
    """Answer PROMPT with MODEL: a bundle, a hub id or a checkpoint folder.

    Sampling options default to the checkpoint's.
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, so it cannot go with --raw.")
    loaded, options = _load(model, options | {"cache_bytes": 0})
    if not raw and system is None and not loaded.chats.has_template:
        if loaded.manifest.task == "text-generation":
            note("This model has no chat template, so it continues the prompt as it is.")
        raw = True
    if raw:
        reply = loaded.generate(prompt, **options)
    else:
        reply = loaded.chat([*_opening(system), {"role": "user", "content": prompt}], **options)

    if as_json:
        text = "".join(reply)
        counts = {"prompt_tokens": len(reply.prompt_ids), "new_tokens": len(reply.ids)}
        print_json({"text": text, "finish_reason": reply.finish_reason, **counts})
    else:
        _stream(reply, [])


@click.command()
@click.argument("model")
@_shared_options
def chat(model: str, system: str | None, **options: Any) -> None:
    """Talk with MODEL: a bundle, a hub id or a checkpoint folder.

    Each line is a message. /clear starts again, and /exit or Ctrl-D leaves. Ctrl-C ends a reply.
    """
    if sys.stdin is None:
        raise EdgellmError("Standard input is closed, so there is no message. Use `edgellm run`.")
    loaded, options = _load(model, options)
    messages = _opening(system)
    # What would refuse every message is said before the first is typed.
    loaded.chat([*messages, {"role": "user", "content": "Hi"}], **options)
    for line in _lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            messages = _opening(system)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        pieces: list[str] = []
        try:
            _stream(loaded.chat(asked, **options), pieces)
        except KeyboardInterrupt:
            click.echo()
        except EdgellmError as error:
            if not sys.stdin.isatty():
                raise
            note(f"Error: {error} /clear starts again.")
            continue
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _load(model: str, options: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    """The model, and the options that are for sampling."""
    sampling = {name: options.pop(name) for name in options.keys() & _OPTION_TYPES}
    for kind in ("json_schema", "grammar"):
        if path := sampling[kind]:
            sampling[kind] = read_text(path, _MAX_GRAMMAR_CHARACTERS + 1)
            if len(sampling[kind]) > _MAX_GRAMMAR_CHARACTERS:
                raise EdgellmError(f"{path} has over {_MAX_GRAMMAR_CHARACTERS:,} characters.")
    return load_model(model, **options), sampling


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):  # gives input() editing and history
            importlib.import_module("readline")
        note("/clear starts again; /exit or Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while line := _read_line(interactive):
            if (line := line.lstrip("\ufeff").rstrip("\r\n")).strip():
                yield line


def _read_line(interactive: bool) -> str:
    try:
        line = input("> ") + "\n" if interactive else sys.stdin.readline(_MAX_LINE_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise EdgellmError(
            f"The input is not valid {error.encoding.upper()}. Convert it to that."
        ) from error
    except OSError as error:
        raise EdgellmError(f"Cannot read standard input: {summary(error)}.") from error
    if len(line) > _MAX_LINE_CHARACTERS:
        raise EdgellmError(f"A line has over {_MAX_LINE_CHARACTERS:,} characters. Shorten it.")
    return line


def _stream(reply: Generation, pieces: list[str]) -> None:
    with progress("Reading the prompt", len(reply.prompt_ids), " tokens", delay=1) as bar:
        reply.on_prefill = bar.update
        for piece in reply:
            bar.close()
            pieces.append(piece)
            click.echo(piece, nl=False)
    click.echo()
    if reply.finish_reason == "length":
        note(f"[Stopped at the length limit, after {len(reply.ids):,} tokens.]")
