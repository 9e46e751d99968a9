"""Noticing that a checkpoint has changed."""

import hashlib
from pathlib import Path


def fingerprint(folder: Path) -> str:
    """Changes when a checkpoint's files do, and costs no read of their contents."""
    files = sorted(
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in folder.iterdir()
        if path.is_file() and path.suffix in {".json", ".jinja", ".safetensors", ".bin", ".model"}
    )
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]
