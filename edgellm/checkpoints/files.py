"""Finding a checkpoint's files, in a folder or on the hub."""

import json
import re
import threading
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from edgellm.bundle.fingerprint import fingerprint
from edgellm.bundle.manifest import CONFIG, Source
from edgellm.checkpoints.sentence.modules import MODULES, read_modules
from edgellm.errors import EdgellmError, notice, summary

ADAPTER_CONFIG = "adapter_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
INDEX = ".index.json"  # after a name, for weights in shards
_MARKERS = (CONFIG, ADAPTER_CONFIG, MODULES)  # every model has one of these at its root
_MAX_JSON_BYTES = 64 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TIMEOUT_SECONDS = 2
_IS_AN_ADAPTER = "It is an adapter, where a whole model is needed"


class NotFound(EdgellmError):
    """A model, or its weights, is neither on disk nor served by the hub."""


class Unreachable(EdgellmError):
    """The hub gave no answer about a file."""


@dataclass(frozen=True)
class Files:
    source: Source
    folder: Path  # the root
    subfolder: str = ""  # where names are looked for
    # Several readers look for the same optional files, and each absent one costs a request.
    _fetched: dict[str, Path | None] = field(default_factory=dict, compare=False, repr=False)

    def under(self, subfolder: str) -> "Files":
        """The same checkpoint, seen from a subfolder of its root."""
        return replace(self, subfolder=subfolder)

    def find(self, name: str) -> Path | None:
        """The file, fetched if need be, or None if the checkpoint has no such file."""
        name = f"{self.subfolder}/{name}" if self.subfolder else name
        if self.source.kind == "hub":
            if name not in self._fetched:
                self._fetched[name] = _download(self.source.location, name, self.source.revision)
            return self._fetched[name]
        return self.folder / name if (self.folder / name).is_file() else None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_json(path)

    def has_weights(self) -> bool:
        config = self.read_json(CONFIG)
        paths = (self.find(name + suffix) for name in WEIGHT_FILES for suffix in ("", INDEX))
        return config is not None and ("transformers_weights" in config or any(paths))


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise EdgellmError(f"{path} is too large to be a config. Name a model's config.json.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise EdgellmError(f"{path} is not valid JSON ({error}). Fix or replace it.") from error
    if not isinstance(content, dict):
        raise EdgellmError(f"{path} does not hold a JSON object. Fix or replace it.")
    return content


def locate(source: str, *markers: str, revision: str | None = None) -> Files:
    """A folder if there is one of this name, or else the hub model, by default at its newest.

    It must have one of the files in `markers`, which is config.json unless they are given.
    """
    path = Path(source).expanduser()
    markers = markers or (CONFIG,)
    if path.is_dir():
        folder = path.resolve()
        try:
            files = _at_model(Files(Source("folder", str(folder), fingerprint(folder)), folder))
        except OSError as error:
            raise EdgellmError(f"Cannot read {error.filename}: {error.strerror}.") from error
        if not any(map(files.find, markers)):
            way_out = _way_out(path / files.subfolder, markers)
            raise EdgellmError(f"{source} has no {markers[0]}. {way_out}.")
        return files
    if path.exists():
        raise EdgellmError(f"{source} is a file. Name the checkpoint's folder, or a hub id.")
    if not _HUB_ID.fullmatch(source):
        raise NotFound(f"No such folder: {source}. Check the path.")
    try:
        return on_hub(source, revision, *markers)
    except Unreachable as error:
        raise Unreachable(f"{error} There is no folder named {source}.") from error


def _at_model(root: Files) -> Files:
    """Early sentence-transformers versions kept the whole model in a subfolder."""
    modules = read_modules(root.find(MODULES))
    return root.under(modules[0].folder if modules else "")


def _way_out(folder: Path, markers: tuple[str, ...]) -> str:
    if CONFIG in markers and (folder / ADAPTER_CONFIG).is_file():
        return _IS_AN_ADAPTER
    if inner := [path.parent for marker in markers for path in folder.glob(f"*/{marker}")]:
        return f"Name a folder inside it, such as {max(inner, key=lambda p: p.stat().st_mtime)}"
    if CONFIG in markers:
        return "Name a checkpoint's folder or a hub id"
    return "Name the folder that PEFT saved"


def on_hub(repository: str, revision: str | None, *markers: str) -> Files:
    for marker in (*markers, MODULES):
        if path := _download(repository, marker, revision):
            # The cache names the folder for its commit, which pins every later file.
            files = _at_model(Files(Source("hub", repository, path.parent.name), path.parent))
            if any(map(files.find, markers)):
                return files
    if ADAPTER_CONFIG not in markers and _download(repository, ADAPTER_CONFIG, revision):
        raise EdgellmError(f"{repository} has no {markers[0]}. {_IS_AN_ADAPTER}.")
    raise _not_found(repository)


def newest_commit(repository: str, revision: str | None) -> str | None:
    """Where a branch of a hub model stands, or None unless the hub says so at once."""
    answers: list[str | None] = []

    def ask() -> None:
        for marker in _MARKERS:
            try:
                url = huggingface_hub.hf_hub_url(repository, marker, revision=revision)
                found = huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
                return answers.append(found.commit_hash)
            except Exception as error:  # being offline is no fault here
                if _status(error) != 404:
                    return None

    # In a thread, since the client's timeout does not cover looking up the host's name.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_TIMEOUT_SECONDS)
    return answers[0] if answers else None


def _download(repository: str, name: str, revision: str | None) -> Path | None:
    # File by file, since some mirrors cannot list a repository.
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except hub_errors.GatedRepoError as error:
        raise NotFound(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise NotFound(f"{repository} has no revision {revision} on the hub.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise _not_found(repository) from error
    except Exception as error:  # the hub's client also lets its HTTP library's errors through
        # Only the hub can prove a file absent. Assuming so could drop a template or stop id.
        cause = error.__cause__ or error
        status = _status(cause)
        known = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        absent = isinstance(error, hub_errors.RemoteEntryNotFoundError) or status == 404
        if absent or known is huggingface_hub._CACHED_NO_EXIST:
            return None
        if status in {401, 403}:
            raise _not_found(repository) from error
        folder = _snapshot(repository, revision)
        if folder and huggingface_hub.is_offline_mode():  # the user trusts the cache
            _notify_offline_mode(folder)
            return None
        way_out = f"if {folder} has all you need, set HF_HUB_OFFLINE=1"
        way_out = way_out if folder else "name a local folder"
        raise Unreachable(
            f"Cannot fetch {name} of {repository}: {summary(cause)}\n"
            f"Check the connection and the free disk space, or {way_out}."
        ) from error


def _snapshot(repository: str, revision: str | None) -> Path | None:
    """The hub cache's folder for this revision, if it holds a model's first file."""
    paths = (
        huggingface_hub.try_to_load_from_cache(repository, m, revision=revision) for m in _MARKERS
    )
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


@cache  # once for each model
def _notify_offline_mode(folder: Path) -> None:
    notice(
        f"HF_HUB_OFFLINE is set, so a file not in {folder} counts as absent, as in transformers."
    )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _not_found(source: str) -> NotFound:
    return NotFound(
        f"No such folder: {source}. Nor will the hub serve a model of that name. Check the name; "
        "for a private or gated model, run `hf auth login` or set HF_TOKEN."
    )
