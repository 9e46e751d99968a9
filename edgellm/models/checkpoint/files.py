"""Finding a checkpoint's files, in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from edgellm.bundle.fingerprint import fingerprint
from edgellm.bundle.manifest import CONFIG, Source
from edgellm.errors import EdgellmError, summary

ADAPTER_CONFIG = "adapter_config.json"
_MAX_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Files:
    source: Source
    folder: Path

    def find(self, name: str) -> Path | None:
        """The file, fetched if need be, or None if the checkpoint has no such file."""
        if self.source.kind == "hub":
            return _download(self.source.location, name, self.source.revision)
        return self.folder / name if (self.folder / name).is_file() else None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_json(path)


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise EdgellmError(f"{path} is too large to be a config. Name a model's config.json.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise EdgellmError(f"{path} is not valid JSON ({error}). Mend or replace it.") from error
    if not isinstance(content, dict):
        raise EdgellmError(f"{path} does not hold a JSON object. Mend or replace it.")
    return content


def locate(source: str, marker: str = CONFIG) -> Files:
    """A folder if there is one of this name, or else the hub model's newest revision.

    `marker` is the file that it must have.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / marker).is_file():
            way_out = "Name a checkpoint's folder or a hub id"
            if marker == ADAPTER_CONFIG:
                way_out = "Name the folder that PEFT saved"
            elif (path / ADAPTER_CONFIG).is_file():
                way_out = "It is an adapter: name its base model, and give it as --adapter"
            raise EdgellmError(f"{source} has no {marker}. {way_out}.")
        folder = path.resolve()
        return Files(Source("folder", str(folder), fingerprint(folder)), folder)
    if path.exists():
        raise EdgellmError(f"{source} is a file. Name the checkpoint's folder, or a hub id.")
    return on_hub(source, None, marker)


def on_hub(repository: str, revision: str | None, marker: str = CONFIG) -> Files:
    config = _download(repository, marker, revision)
    if config is None:
        raise _not_found(repository)
    # The cache names the folder for its commit, which pins every later file.
    return Files(Source("hub", repository, config.parent.name), config.parent)


def _download(repository: str, name: str, revision: str | None) -> Path | None:
    # File by file, since some mirrors cannot list a repository.
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except hub_errors.GatedRepoError as error:
        raise EdgellmError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise _not_found(repository) from error
    except Exception as error:  # the hub's client also lets its HTTP library's errors through
        # Only the hub's word proves a file absent. To guess would drop a template or stop id.
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        known = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(error, hub_errors.RemoteEntryNotFoundError) or status == 404:
            return None
        if known is huggingface_hub._CACHED_NO_EXIST:
            return None
        if status in {401, 403}:
            raise _not_found(repository) from error
        config = huggingface_hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
        folder = Path(config).parent if isinstance(config, str) else None
        way_out = f"if {folder} has all you need, name that" if folder else "name a local folder"
        raise EdgellmError(
            f"Cannot fetch {name} of {repository}: {summary(cause)}\n"
            f"Check the connection and the free disk space, or {way_out}."
        ) from error


def _not_found(source: str) -> EdgellmError:
    return EdgellmError(
        f"{source} is neither a folder nor a model that the hub will serve. Check the name; for a "
        "private or gated model, run `hf auth login` or set HF_TOKEN."
    )
