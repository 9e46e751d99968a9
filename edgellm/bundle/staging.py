"""Writing a bundle beside its destination, so that a failure leaves the earlier one whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from edgellm import system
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
    new, old, lock = (work / name for name in ("new", "old", "lock"))
    taken = EdgellmError(f"Another export is writing {output}. Wait for it to end.")
    try:
        work.mkdir(parents=True, exist_ok=True)
        with system.locked(lock, taken):
            try:
                _clean(work, output)
                new.mkdir()
                yield new
                for path in [*new.iterdir(), new]:
                    system.flush(path)
                check_destination(output)
                if not output.exists():
                    new.rename(output)
                elif not system.swap_folders(new, output):
                    output.rename(old)
                    new.rename(output)
                system.flush(output.parent)
            finally:
                _clean(work, output)
                with suppress(OSError):  # the next export may have begun in it
                    lock.unlink()
                    work.rmdir()
    except OSError as error:
        raise EdgellmError(
            f"Cannot write {output}: {error.strerror or error}. Free some space or choose another "
            "folder; any earlier bundle there is unchanged."
        ) from error


def _clean(work: Path, output: Path) -> None:
    """Remove what this export or a killed one left, after undoing a half-made swap."""
    if (work / "old").exists() and not output.exists():
        (work / "old").rename(output)
    for name in ("new", "old"):
        shutil.rmtree(work / name, ignore_errors=True)
