"""Writing a bundle beside its destination, so that a failure leaves the earlier one whole."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from edgellm.bundle.folder import is_bundle
from edgellm.bundle.manifest import MANIFEST
from edgellm.errors import EdgellmError


class _Listing(msgspec.Struct):
    """What a manifest of any format version has."""

    format_version: int
    files: dict[str, object]


def check_destination(output: Path) -> None:
    """Refuse to replace anything but an empty folder or a bundle's own files."""
    if output.resolve() == Path.cwd() or os.path.ismount(output.resolve()):
        raise EdgellmError(
            f"An export replaces its whole folder, and {output} is the current folder or a mount "
            f"point. Name a folder inside it, such as {output / 'bundle'}."
        )
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    way_out = "so it will not be overwritten. Choose another output folder"
    if not is_bundle(output):
        raise EdgellmError(f"{output} exists and is not a bundle, {way_out}.")
    try:
        listing = msgspec.json.decode((output / MANIFEST).read_text("utf-8-sig"), type=_Listing)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise EdgellmError(
            f"{output} has a damaged {MANIFEST}, {way_out}, or delete it."
        ) from error
    foreign = sorted({path.name for path in output.iterdir()} - {MANIFEST, *listing.files})
    if foreign:
        raise EdgellmError(
            f"{output} holds {foreign[0]}, which is not part of a bundle, {way_out}."
        )


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `output` if the block succeeds."""
    output = output.resolve()
    work = output.with_name(f".{output.name}.partial")
    new, old = work / "new", work / "old"
    try:
        with _locked(work, output):
            try:
                _clean(work, output)
                new.mkdir()
                yield new
                for path in [*new.iterdir(), new]:
                    _flush(path)
                check_destination(output)
                if not output.exists():
                    new.rename(output)
                elif not _exchange(new, output):
                    output.rename(old)
                    new.rename(output)
                _flush(output.parent)
            finally:
                _clean(work, output)
                work.rmdir()
    except OSError as error:
        raise EdgellmError(
            f"Cannot write {output}: {error.strerror or error}. Free some space or choose another "
            "folder; any earlier bundle there is unchanged."
        ) from error


@contextmanager
def _locked(work: Path, output: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EdgellmError(f"Another export is writing {output}. Wait for it to end.") from None
        yield
    finally:
        os.close(descriptor)


def _clean(work: Path, output: Path) -> None:
    """Remove what this export or a killed one left, after undoing a half-made swap."""
    if (work / "old").exists() and not output.exists():
        (work / "old").rename(output)
    for name in ("new", "old"):
        shutil.rmtree(work / name, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where Linux and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    at_cwd, exchange = -100, 2
    return bool(renameat2 and renameat2(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
