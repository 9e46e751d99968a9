"""Opening the MODEL that a command names."""

from typing import Any

import click

from edgellm import api
from edgellm.bundle.manifest import Precision
from edgellm.cli.cache import bundle_for, precision_option
from edgellm.cli.options import combined, engine_options
from edgellm.runtime.model import Model

model_options = combined(precision_option, engine_options)
draft_option = click.option(
    "--draft", metavar="MODEL", help="A smaller model of the same series, which drafts tokens."
)


def load_model(
    model: str, precision: Precision | None, provider: str, draft: str | None = None, **options: Any
) -> Model:
    """A checkpoint is exported first, unless the cache has its bundle."""
    bundle = bundle_for(model, precision, provider)
    draft_bundle = bundle_for(draft, None, provider) if draft else None
    return api.load(bundle, provider, draft=draft_bundle, **options)
