"""`serve`."""

import os
from importlib.util import find_spec
from pathlib import Path

import click

from edgellm import api, system
from edgellm.bundle.manifest import Precision
from edgellm.cli.cache import bundle_for, precision_option
from edgellm.cli.options import draft_option, engine_options, note
from edgellm.errors import EdgellmError, missing_extra
from edgellm.runtime.model import DEFAULT_SLOTS, MOST_SLOTS


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option(
    "--api-key", envvar="EDGELLM_API_KEY", show_envvar=True, help="Needed beyond loopback."
)
@click.option(
    "--slots",
    type=click.IntRange(1, MOST_SLOTS),
    default=DEFAULT_SLOTS,
    show_default=True,
    help="The replies that each model writes at once.",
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
    help="Each model's memory for prefixes.  [default: an eighth of what is free, up to 1 GiB]",
)
@draft_option
@precision_option
@engine_options
def serve(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    slots: int,
    queue: int,
    cache_mb: int | None,
    draft: str | None,
    precision: Precision | None,
    provider: str,
    threads: int | None,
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
    with app.listen(host, port, api_key) as listener:
        loaded = {
            name: api.load(
                bundle_for(model, precision, provider),
                provider,
                threads,
                draft=bundle_for(draft, None, provider) if draft and name == names[0] else None,
                slots=slots,
                cache_bytes=None if cache_mb is None else cache_mb * 10**6,
            )
            for name, model in zip(names, models, strict=True)
        }
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        note(f"Serving {', '.join(names)} at http://{address}/v1")
        app.serve(loaded, listener, api_key, queue)


def _name(model: str) -> str:
    path = Path(model).expanduser()
    # A link keeps its own name.
    return Path(os.path.normpath(path.absolute())).name if path.is_dir() else model
