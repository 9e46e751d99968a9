"""What a calibration has finished, kept on disk so that a killed one can go on."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from edgellm.errors import EdgellmError

_JOB = "job"


class Journal:
    """A folder beside the output. It is emptied first if another job left it."""

    def __init__(self, output: Path, job: str) -> None:
        output = output.resolve()
        self.folder = folder = output.with_name(f".{output.name}.calibration")
        if folder.exists() and any(folder.iterdir()) and not any(folder.glob(f"{_JOB}.*")):
            raise EdgellmError(f"{folder} is in the way of calibration. Move it, or change -o.")
        if folder.exists() and self.read(_JOB) != job:
            self.discard()
        self.resumed = folder.exists()
        folder.mkdir(exist_ok=True)
        self.write(_JOB, job)

    def read(self, name: str) -> Any:
        path = self.folder / f"{name}.pt"
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def write(self, name: str, content: object) -> None:
        unfinished = self.folder / f"{name}.partial"
        with unfinished.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.folder / f"{name}.pt")

    def discard(self) -> None:
        # The job goes last: what is left of a folder without one is taken for someone else's.
        for path in sorted(
            self.folder.iterdir(), key=lambda path: (path.stem == _JOB, path.suffix)
        ):
            path.unlink()
        shutil.rmtree(self.folder)
