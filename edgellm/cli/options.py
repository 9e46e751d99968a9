"""Options and output that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click
import msgspec

from edgellm.runtime.engine import PROVIDERS

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def combined(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def choice_option(name: str, literal: Any, help_text: str) -> Callable[[Command], Command]:
    return click.option(name, type=click.Choice(get_args(literal)), help=help_text)


engine_options = combined(
    click.option("--provider", type=click.Choice(PROVIDERS), default="auto", show_default=True),
    click.option(
        "--threads",
        type=click.IntRange(1),
        help="[default: the physical cores, within any CPU quota]",
    ),
)


def print_json(result: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(result)).decode())


def print_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        click.echo(f"{label:<{width}}  {value}")


def note(message: str) -> None:
    click.echo(message, err=True)
