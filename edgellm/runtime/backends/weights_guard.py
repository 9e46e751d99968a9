"""Noticing that the weights file was written to while a model has it mapped."""

import ctypes
import os
import weakref

from edgellm import system
from edgellm.bundle.folder import Bundle, digest_file
from edgellm.errors import RunFailed
from edgellm.runtime.backends.libraries import cpu_library


class WeightsGuard:
    """To replace or delete the file is harmless, since the mapping keeps the old one."""

    def __init__(self, bundle: Bundle) -> None:
        self._path = bundle.weights
        self._digest = bundle.manifest.files[bundle.weights.name]
        self._descriptor = os.open(self._path, os.O_RDONLY)
        self._known = os.fstat(self._descriptor)
        self._overwritten = False
        if library := cpu_library():
            library.edgellm_watch_file(self._descriptor)
        weakref.finalize(self, _close, self._descriptor, library)

    def check(self) -> None:
        now, known = os.fstat(self._descriptor), self._known
        if (now.st_size, now.st_mtime_ns) != (known.st_size, known.st_mtime_ns):
            self._overwritten = True
        elif now.st_ctime_ns != known.st_ctime_ns and not self._overwritten:
            # `cp -p` can restore the time, so only the content tells it from `chmod`.
            if now.st_nlink == known.st_nlink:
                self._overwritten |= digest_file(system.path_of(self._descriptor)) != self._digest
            self._known = now
        if self._overwritten:
            raise RunFailed(
                f"{self._path} was overwritten while the model was loaded. Load it again. To "
                "update a bundle in use, export to its folder, or move a new folder into its place."
            )


def _close(descriptor: int, library: ctypes.CDLL | None) -> None:
    if library:
        library.edgellm_unwatch_file(descriptor)
    os.close(descriptor)
