"""Exporting a checkpoint once, for the commands that run one."""

import hashlib
import re
import shutil
from pathlib import Path
from typing import cast, get_args

import click

from edgellm import api
from edgellm.bundle.fingerprint import fingerprint
from edgellm.bundle.folder import cache_folder, is_bundle, open_bundle
from edgellm.bundle.manifest import MODULE, WEIGHTS, Precision, Provider, Source
from edgellm.cli.options import note
from edgellm.errors import EdgellmError
from edgellm.runtime.session import check_provider

# INT4 needs minutes of calibration, too long to wait for a first answer.
DEFAULT_PRECISION: Precision = "int8"
_NAMING = 1  # a new value would leave every earlier export behind

precision_option = click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    help=f"For a MODEL that is not a bundle yet.  [default: {DEFAULT_PRECISION}]",
)


def bundle_for(model: str, precision: Precision | None, provider: str) -> Path:
    """`model` itself if it is a bundle, or else its export in the user's cache."""
    path = Path(model).expanduser()
    if is_bundle(path) or any((path / name).exists() for name in (WEIGHTS, MODULE)):
        if precision and precision != (actual := open_bundle(path).manifest.precision):
            raise EdgellmError(
                f"{model} is a bundle in {actual}. Omit --precision, or use `edgellm quantize`."
            )
        return path

    precision = precision or DEFAULT_PRECISION
    local = path.is_dir()
    location = path.resolve() if local else Path(model)
    digest = hashlib.sha256(repr((str(location), _NAMING)).encode()).hexdigest()[:12]
    name = re.sub(r"[^\w.-]", "-", location.name)[:80]
    device = "cpu" if provider == "auto" else cast(Provider, provider)
    check_provider(device)  # before the long work
    form = precision if device == "cpu" else f"{precision}-{device}"
    cached = cache_folder() / "bundles" / f"{name}-{form}-{digest}"

    source = _intact_source(cached)
    if source and (not local or source.revision == fingerprint(path)):
        note(f"Using the {precision} export of {model} in {cached}")
    else:
        kind = "checkpoint" if local else "hub model"
        note(f"{model} is not a bundle. Exporting it as a {kind} in {precision}, once, to {cached}")
        if not source:
            shutil.rmtree(cached, ignore_errors=True)
        api.export(model, cached, precision, device=device)
    return cached


def _intact_source(folder: Path) -> Source | None:
    try:
        return open_bundle(folder).manifest.source
    except EdgellmError:
        return None
