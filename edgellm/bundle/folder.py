"""Opening a bundle, and proving that its files are the ones that were written."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import platformdirs

from edgellm.bundle.manifest import (
    CONFIG,
    FORMAT_VERSION,
    GRAPH,
    MANIFEST,
    MLIR,
    MODULE,
    PROJECTIONS,
    TOKENIZER,
    FileDigest,
    Manifest,
)
from edgellm.bundle.migration import migrated
from edgellm.errors import EdgellmError
from edgellm.progress import progress

# Files above this size are hashed once, not at every load.
_REMEMBER_BYTES = 16 << 20

Version = tuple[int, ...]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    verified: dict[str, Version]  # each file, as it was when it matched its digest

    @property
    def weights(self) -> Path:
        return self.folder / self.manifest.weights_file

    def read(self, name: str) -> bytes | None:
        """A file that the manifest lists, or None."""
        if name not in self.manifest.files:
            return None
        with self.unchanged():
            return (self.folder / name).read_bytes()

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around any reading of the files, which must still be those that were verified."""
        try:
            yield
        finally:
            for name, version in self.verified.items():
                if not (path := self.folder / name).exists() or _version(path) != version:
                    raise EdgellmError(
                        f"{path} has changed since the bundle was opened. Load it again, once "
                        "nothing is writing to it."
                    )

    def text_files(self) -> dict[str, bytes]:
        """The tokenizer, the chat templates and an embedder's projections, by name."""
        return {
            name: self.read(name) or b""
            for name in self.manifest.files
            if name in {TOKENIZER, PROJECTIONS} or name.endswith(".jinja")
        }


class _Versioned(msgspec.Struct):
    format_version: int


def cache_folder() -> Path:
    return Path(os.environ.get("EDGELLM_CACHE") or platformdirs.user_cache_path("edgellm"))


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def open_bundle(folder: Path) -> Bundle:
    if not is_bundle(folder):
        state = f"has no {MANIFEST}, so it is not a bundle" if folder.exists() else "does not exist"
        raise EdgellmError(f"{folder} {state}. `edgellm export SOURCE -o DIR` makes a bundle.")
    manifest = _read_manifest(folder)
    verified = {name: _verify(folder / name, digest) for name, digest in manifest.files.items()}
    return Bundle(folder, migrated(manifest, (folder / CONFIG).read_bytes()), verified)


def open_config(folder: Path) -> tuple[Manifest, str]:
    """A bundle's manifest and config, without a look at its weights."""
    manifest = _read_manifest(folder)
    _verify(folder / CONFIG, manifest.files[CONFIG])
    config = (folder / CONFIG).read_bytes()
    return migrated(manifest, config), config.decode()


def manifest_bytes(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest), indent=1)


def digest_file(path: Path) -> FileDigest:
    sha256, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file, progress(f"Hashing {path.name}", size, "B", delay=1) as bar:
        while block := file.read(1 << 20):
            sha256.update(block)
            bar.update(len(block))
    return FileDigest(size, sha256.hexdigest())


def damaged(folder: Path, cause: str, way_out: str = "Copy or export it again") -> EdgellmError:
    return EdgellmError(f"The bundle {folder} is damaged: {cause}. {way_out}.")


def _read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise EdgellmError(
                f"{folder} is a bundle of format {version}, and this edgellm reads up to format "
                f"{FORMAT_VERSION}. Upgrade edgellm, or export the model again with this version."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(
            folder,
            f"{MANIFEST} cannot be read ({error})",
            "Mend that file, or copy the bundle again",
        ) from error
    graphs = (MLIR, MODULE) if manifest.compiled else (GRAPH,)
    for name in (*graphs, manifest.weights_file, CONFIG):
        if name not in manifest.files:
            raise damaged(folder, f"{MANIFEST} does not list {name}")
    return manifest


def _version(path: Path) -> Version:
    """Any write to the file changes its ctime, and so this."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns


def _verify(path: Path, expected: FileDigest) -> Version:
    if not path.is_file():
        raise damaged(path.parent, f"{path.name} is missing")
    version, size = _version(path), path.stat().st_size
    if size != expected.size:
        raise damaged(path.parent, f"{path.name} has {size:,} of {expected.size:,} bytes")

    identity = repr((expected.sha256, *version))
    stamp = cache_folder() / "verified" / hashlib.sha256(identity.encode()).hexdigest()
    if os.access(stamp, os.F_OK):
        return version
    if digest_file(path) != expected:
        raise damaged(path.parent, f"{path.name} does not match its SHA-256")
    if size > _REMEMBER_BYTES:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()
    return version
