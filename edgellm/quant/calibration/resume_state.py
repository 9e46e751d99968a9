"""What a calibration has finished, kept on disk so that an interrupted one can resume."""

import io
from pathlib import Path
from typing import Any

import torch

from edgellm import system
from edgellm.errors import EdgellmError

_JOB = "job"


class ResumeState:
    """A folder beside the output."""

    def __init__(self, output: Path) -> None:
        output = output.resolve()
        self.folder = output.with_name(f".{output.name}.calibration")

    def begin(self, job: str) -> bool:
        """Whether this job has run before. The work of any other is dropped."""
        resumed = self.read(_JOB) == job
        if not resumed:
            self.discard()
            if self.folder.exists() and any(self.folder.iterdir()):
                raise EdgellmError(
                    f"{self.folder} is in the way. Move it, or choose another output."
                )
            self.folder.mkdir(exist_ok=True)
            self.write(_JOB, job)
        return resumed

    def read(self, name: str) -> Any:
        path = self.folder / f"{name}.pt"
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def write(self, name: str, content: object) -> None:
        # Through memory, since Torch reports a full disk as an error of its own.
        saved = io.BytesIO()
        unfinished = self.folder / f"{name}.partial"
        torch.save(content, saved)
        unfinished.write_bytes(saved.getbuffer())
        system.flush(unfinished)
        unfinished.replace(self.folder / f"{name}.pt")

    def discard(self) -> None:
        """A folder without a job is someone else's, so that file goes last."""
        if any(self.folder.glob(f"{_JOB}.p*")):
            for path in sorted(self.folder.iterdir(), key=lambda path: path.stem == _JOB):
                path.unlink()
            self.folder.rmdir()
