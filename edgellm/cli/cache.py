"""Exporting a checkpoint once, for the commands that run one, and again when it is out of date."""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import cast

import msgspec

from edgellm import api
from edgellm.bundle.fingerprint import has_same_contents, is_untouched
from edgellm.bundle.folder import cache_folder, is_bundle, open_bundle
from edgellm.bundle.manifest import CONFIG, MODULE, WEIGHTS, Precision, Provider, Source
from edgellm.cli.options import note
from edgellm.errors import EdgellmError, missing_extra
from edgellm.exporters.identity import can_export, exporter_identity
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS

# INT4 needs minutes of calibration, too long to wait for a first answer.
DEFAULT_PRECISION: Precision = "int8"
_NAMING = 1  # a new value would leave every earlier export behind


class _Receipt(msgspec.Struct):
    """What a cached export depends on, beyond the source in its manifest. It lies beside it."""

    exporter: str = ""
    base_revision: str | None = None  # the branch or commit to which an adapter pins its base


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
    device = "cpu" if provider == "auto" else cast(Provider, provider)
    runner = EXECUTION_PROVIDERS[device]
    runner.check()  # before the long work
    cached = _cache_path(model, f"{precision}-{device}" if runner.is_gpu else precision)
    source = _intact_source(cached)
    reason = _why_outdated(source, _read_receipt(cached)) if source else f"{model} is not a bundle"
    if reason is None:
        note(f"Using the {precision} export of {model} in {cached}")
        return cached

    # An export of other weights would give wrong answers. An older one of the same weights, or
    # of a hub model's earlier revision, is better than none.
    usable = source is not None and not _changed_folder(source, has_same_contents)
    if can_export():
        from edgellm.checkpoints.files import NotFound, Unreachable

        try:
            _export(model, cached, precision, device, reason)
            return cached
        except (NotFound, Unreachable) as error:
            if not usable:
                raise
            obstacle = str(error).splitlines()[0]
    else:
        obstacle = str(missing_extra("An export", "Torch", "export"))
        if not usable:
            absent = not source and not path.exists()
            cause = f"No such folder: {model}, so it is taken as a hub id" if absent else reason
            raise EdgellmError(f"{cause}. {obstacle}")
    note(f"{reason}. {obstacle}\nUsing the earlier {precision} export of {model} in {cached}")
    return cached


def _cache_path(model: str, variant: str) -> Path:
    """One for each model and variant, so that a new export replaces the outdated one."""
    path = Path(model).expanduser()
    location = path.resolve() if path.is_dir() else Path(model)
    digest = hashlib.sha256(repr((str(location), _NAMING)).encode()).hexdigest()[:12]
    name = re.sub(r"[^\w.-]", "-", location.name)[:80]
    return cache_folder() / "bundles" / f"{name}-{variant}-{digest}"


def _export(model: str, cached: Path, precision: Precision, device: str, reason: str) -> None:
    from edgellm.checkpoints.files import ADAPTER_CONFIG, locate
    from edgellm.checkpoints.origin import named_base

    files = locate(model, CONFIG, ADAPTER_CONFIG)  # a mistyped name stops here
    receipt = _Receipt(exporter_identity(), named_base(files)[1])
    note(f"{reason}. Exporting {model} in {precision} to {cached}")
    if not _intact_source(cached):
        _receipt_path(cached).unlink(missing_ok=True)
        shutil.rmtree(cached, ignore_errors=True)
    api.export(model, cached, precision, device=device)
    _receipt_path(cached).write_bytes(msgspec.json.encode(receipt))


def _why_outdated(source: Source, receipt: _Receipt) -> str | None:
    touched = _changed_folder(source, is_untouched)
    if touched and (changed := _changed_folder(source, has_same_contents)):
        return f"{changed} has changed since the last export"
    if receipt.exporter != exporter_identity():
        return "edgellm or a library that it exports with has changed since the last export"
    if touched:
        return f"{touched} may have changed since the last export"
    for part, branch in ((source.adapter, None), (source, receipt.base_revision)):
        if part and part.kind == "hub" and can_export():
            from edgellm.checkpoints.files import newest_commit

            if newest_commit(part.location, branch) not in (None, part.revision):
                return f"{part.location} has a new revision on the hub"
    return None


def _changed_folder(source: Source, is_same: Callable[[Path, str], bool]) -> Path | None:
    for part in (source, source.adapter):
        if part and part.kind == "folder":
            folder = Path(part.location)
            try:
                if not folder.is_dir() or not is_same(folder, part.revision):
                    return folder
            except OSError:  # it is unreadable, or being written
                return folder
    return None


def _receipt_path(cached: Path) -> Path:
    return cached.with_name(f"{cached.name}.json")


def _read_receipt(cached: Path) -> _Receipt:
    try:
        return msgspec.json.decode(_receipt_path(cached).read_bytes(), type=_Receipt)
    except (OSError, msgspec.DecodeError):
        return _Receipt()


def _intact_source(folder: Path) -> Source | None:
    try:
        return open_bundle(folder).manifest.source
    except EdgellmError:
        return None
