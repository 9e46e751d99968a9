"""An MLIR bundle is a program, so it runs only for a user who made it or has vouched for it."""

import hashlib
from pathlib import Path

from edgellm.bundle.folder import Bundle, cache_folder
from edgellm.errors import EdgellmError


def _stamp(bundle: Bundle) -> Path:
    """Compiled code checks no index, so all that bounds one is part of what is trusted."""
    manifest = bundle.manifest
    bounds = (manifest.vocab_size, manifest.context, manifest.step_tokens, manifest.encoding)
    identity = repr((manifest.files, manifest.compiled, manifest.state, bounds))
    return cache_folder() / "trusted" / hashlib.sha256(identity.encode()).hexdigest()


def trust(bundle: Bundle) -> None:
    if bundle.manifest.compiled:
        stamp = _stamp(bundle)
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


def check_trusted(bundle: Bundle) -> None:
    if not _stamp(bundle).exists():
        raise EdgellmError(
            f"{bundle.folder} holds machine code that was not exported here, or has been changed. "
            f"If you know where it comes from, run `edgellm trust {bundle.folder}` once."
        )
