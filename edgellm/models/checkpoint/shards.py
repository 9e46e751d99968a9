"""The tensors of a checkpoint, by their names on disk."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from edgellm.errors import EdgellmError, summary
from edgellm.models.checkpoint.files import Files

# Mapped pages count as resident until their file is closed, so it is reopened this often.
_VALUES_PER_OPENING = 8 << 20
_CHECKPOINT_FILES = ("model.safetensors", "pytorch_model.bin")
_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


Index = slice | tuple[int | slice, ...]


class Tensors(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read(self, key: str, index: Index) -> Tensor:
        """Part of a tensor, in float32."""


class Shards:
    def __init__(
        self, files: Files, names: tuple[str, ...] = _CHECKPOINT_FILES, integers: str = ""
    ) -> None:
        """`integers` is a pattern for the tensors that may hold whole numbers."""
        self._integers = integers
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        self._opened: tuple[Path, Callable[[str], Any]] | None = None
        self._values_left = 0.0
        for path in _weight_files(files, names):
            shapes = self._open(path)
            self.shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)

    def read(self, key: str, index: Index) -> Tensor:
        part = self.stored(key, index)
        if part.dtype not in _FLOATS and not re.fullmatch(self._integers, key):
            raise EdgellmError(
                f"{key} in {self._paths[key]} is {part.dtype}. Export an fp32, fp16 or bf16 "
                "checkpoint."
            )
        return part.to(torch.float32, copy=True)

    def stored(self, key: str, index: Index) -> Tensor:
        """Part of a tensor, in its own type."""
        path = self._paths[key]
        if self._opened is None or self._opened[0] != path or self._values_left <= 0:
            self._open(path)
        assert self._opened
        part = self._opened[1](key)[index]
        self._values_left -= part.numel()
        return part.detach()

    def _open(self, path: Path) -> dict[str, tuple[int, ...]]:
        self._opened, self._values_left = None, _VALUES_PER_OPENING
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                self._opened = (path, file.get_slice)
                return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            # The format from before Torch 1.6 cannot be mapped, so such a file is held whole.
            mappable = zipfile.is_zipfile(path)
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
            self._opened = (path, content.__getitem__)
            self._values_left = _VALUES_PER_OPENING if mappable else float("inf")
            return {key: tuple(tensor.shape) for key, tensor in content.items()}
        except Exception as error:  # unpickling can raise anything
            # Torch's message advises loading the file unsafely.
            unsafe = "weights_only" in str(error)
            cause = "it holds more than tensors" if unsafe else summary(error)
            raise EdgellmError(
                f"{path} is truncated, damaged or not a weights file ({cause}). "
                "Delete it and download it again."
            ) from error


def _weight_files(files: Files, names: tuple[str, ...]) -> list[Path]:
    for name in names:
        if single := files.find(name):
            return [single]
        index_name = f"{name}.index.json"
        if (index := files.read_json(index_name)) is not None:
            shards = index.get("weight_map")
            if not isinstance(shards, dict):
                raise EdgellmError(f"{index_name} has no weight_map. Download it again.")
            return [_shard(files, shard) for shard in sorted(set(map(str, shards.values())))]
    raise EdgellmError(
        f"{files.source.location} has no {' or '.join(names)}, whole or in "
        "shards. Name a checkpoint in the transformers format."
    )


def _shard(files: Files, name: str) -> Path:
    path = files.find(name) if Path(name).name == name else None
    if path is None:
        raise EdgellmError(f"{files.source.location} lacks the shard {name}. Download it again.")
    return path
