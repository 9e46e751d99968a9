"""An MLIR bundle is a program, so it runs only for a user who made it or has vouched for it."""

import hashlib
from pathlib import Path
from tempfile import TemporaryFile

from edgellm.bundle.folder import Bundle, cache_folder
from edgellm.errors import EdgellmError


def _stamp(bundle: Bundle) -> Path:
    """Compiled code checks no index, so all that bounds one is part of what is trusted."""
    manifest = bundle.manifest
    bounds = (manifest.vocab_size, manifest.context, manifest.step_tokens, manifest.encoding)
    identity = repr((manifest.files, manifest.compiled, manifest.state, bounds))
    # These two defaults bound nothing, and stamps from before format 6 lack them.
    identity = identity.replace(", truncation_side='right', rerank_scores=None", "")
    return cache_folder() / "trusted" / hashlib.sha256(identity.encode()).hexdigest()


def stamps_folder() -> Path:
    folder = cache_folder() / "trusted"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise EdgellmError(
            f"Cannot note a trusted bundle in {folder}: {error.strerror}. Set EDGELLM_CACHE to a "
            "folder that you can write."
        ) from error
    return folder


def trust(bundle: Bundle) -> None:
    if bundle.manifest.compiled:
        (stamps_folder() / _stamp(bundle).name).touch()


def check_trusted(bundle: Bundle) -> None:
    if not _stamp(bundle).exists():
        raise EdgellmError(
            f"{bundle.folder} holds machine code that was not exported here, or has been changed. "
            f"If you know where it comes from, run `edgellm trust {bundle.folder}` once."
        )
