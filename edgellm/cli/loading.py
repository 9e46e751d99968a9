"""Opening the MODEL that a command names."""

from typing import Any

import click

from edgellm import api
from edgellm.bundle.manifest import Precision
from edgellm.cli.cache import DEFAULT_PRECISION, bundle_for
from edgellm.cli.options import choice_option, combined, engine_options
from edgellm.runtime.model import Model

_PRECISION_HELP = f"For a MODEL that is not a bundle yet.  [default: {DEFAULT_PRECISION}]"
model_options = combined(choice_option("--precision", Precision, _PRECISION_HELP), engine_options)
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
