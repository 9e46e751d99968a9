"""Which checkpoint, and which adapter, a folder or a hub id stands for."""

from pathlib import Path

from edgellm.bundle.fingerprint import has_same_contents
from edgellm.bundle.manifest import CONFIG, Source
from edgellm.checkpoints.files import ADAPTER_CONFIG, Files, NotFound, locate, on_hub
from edgellm.errors import EdgellmError, notice

NAME_THE_BASE = "Name the float base model, as in `edgellm export BASE --adapter ADAPTER -o DIR`"


def locate_model(source: str, adapter: str | None = None) -> tuple[Files, Files | None]:
    """The files of the base model, and of the adapter to merge into it."""
    if adapter:
        given = locate(adapter, ADAPTER_CONFIG)
        base, revision = named_base(given)
        files = locate(source, revision=revision if base == source else None)
        if files.source.location != given.source.location and files.find(ADAPTER_CONFIG):
            notice(f"{source} has an adapter of its own, which {given.source.location} replaces.")
        return files, given
    files = locate(source, CONFIG, ADAPTER_CONFIG)
    if not files.find(ADAPTER_CONFIG):
        return files, None
    # For a hub id, transformers takes the named base even if the repository has weights too.
    if files.source.kind == "folder" and files.has_weights():
        notice(
            f"{source} holds both full weights and an adapter. The adapter is applied, as in "
            f"transformers. If the weights already include it, move {ADAPTER_CONFIG} away."
        )
        return files, files

    base, revision = named_base(files)
    if not base:
        raise EdgellmError(f"{source} is an adapter that names no base model. {NAME_THE_BASE}.")
    try:
        base_files = locate(base, revision=revision)
    except NotFound as error:
        cause = f"{source} is an adapter for {base}. {error}"
        raise EdgellmError(f"{cause} {NAME_THE_BASE}.") from error
    notice(f"{source} is an adapter. It is applied to the base model that it names, {base}.")
    return base_files, files


def named_base(adapter: Files) -> tuple[str | None, str | None]:
    """The model that an adapter was trained on, and its revision if that was pinned."""
    settings = adapter.read_json(ADAPTER_CONFIG) or {}
    base, revision = (settings.get(key) for key in ("base_model_name_or_path", "revision"))
    return str(base) if base else None, str(revision) if revision else None


def locate_recorded(source: Source) -> tuple[Files, Files | None]:
    """The files that a bundle was exported from, which must not have changed since."""
    adapter = _unchanged(source.adapter, ADAPTER_CONFIG) if source.adapter else None
    return _unchanged(source, CONFIG), adapter


def _unchanged(source: Source, marker: str) -> Files:
    if source.kind == "hub":
        return on_hub(source.location, source.revision, marker)
    folder = Path(source.location)
    if not folder.is_dir() or not has_same_contents(folder, source.revision):
        state = "has changed" if folder.is_dir() else "is gone"
        raise EdgellmError(
            f"The bundle's source, {folder}, {state} since the export. Name the checkpoint to "
            "compare with in --reference."
        )
    return locate(source.location, marker)
