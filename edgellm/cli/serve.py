"""`serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from edgellm import system
from edgellm.cli.loading import draft_option, load_model, model_options
from edgellm.cli.options import note
from edgellm.errors import EdgellmError, missing_extra
from edgellm.runtime.model import DEFAULT_SLOTS, MAX_SLOTS


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option(
    "--api-key", envvar="EDGELLM_API_KEY", show_envvar=True, help="Needed beyond loopback."
)
@click.option(
    "--slots",
    type=click.IntRange(1, MAX_SLOTS),
    default=DEFAULT_SLOTS,
    show_default=True,
    help="The replies that each model generates at once.",
)
@click.option(
    "--queue",
    type=click.IntRange(1, 1024),
    default=64,
    show_default=True,
    help="The most requests, running or waiting.",
)
@click.option(
    "--cache-mb",
    type=click.IntRange(0),
    help="Each model's prefix cache.  [default: an eighth of what is free, up to 1 GiB]",
)
@draft_option
@model_options
def serve(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    queue: int,
    cache_mb: int | None,
    draft: str | None,
    **options: Any,
) -> None:
    """Serve each MODEL over OpenAI's API, under its folder's name or its hub id.

    A draft is for the first MODEL.
    """
    for package in ("starlette", "uvicorn"):
        if not find_spec(package):
            raise missing_extra("The server", package, "serve")
    from edgellm.server import app

    names = [_name(model) for model in models]
    if twice := [name for name in names if names.count(name) > 1]:
        raise EdgellmError(f"Two models would be called {twice[0]!r}. Rename one's folder.")
    system.share_malloc_arenas()  # before any thread starts
    options["cache_bytes"] = None if cache_mb is None else cache_mb * 10**6
    with app.listen(host, port, api_key) as listener:
        loaded = {
            name: load_model(model, draft=draft if name == names[0] else None, **options)
            for name, model in zip(names, models, strict=True)
        }
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        note(f"Serving {', '.join(names)} at http://{address}/v1")
        app.serve(loaded, listener, api_key, queue)


def _name(model: str) -> str:
    path = Path(model).expanduser()
    # A link keeps its own name.
    return Path(os.path.normpath(path.absolute())).name if path.is_dir() else model
