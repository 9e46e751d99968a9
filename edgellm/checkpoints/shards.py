"""The tensors of a checkpoint, by their names on disk."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from edgellm.bundle.fingerprint import is_inside
from edgellm.checkpoints.files import INDEX, WEIGHT_FILES, Files, NotFound, read_json
from edgellm.checkpoints.validation import first_few
from edgellm.errors import EdgellmError, notice, summary
from edgellm.models.unsupported import unsupported

# Mapped pages count as resident until their file is closed, so it is reopened this often.
_VALUES_PER_OPENING = 8 << 20
_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}

Index = slice | tuple[int | slice, ...]


class Tensors(Protocol):
    shapes: dict[str, tuple[int, ...]]

    def read(self, key: str, index: Index) -> Tensor:
        """Part of a tensor, in float32."""


class Shards:
    def __init__(
        self, files: Files, names: tuple[str, ...] = WEIGHT_FILES, integers: str = ""
    ) -> None:
        """`integers` is a pattern for the tensors that may hold whole numbers."""
        self._integers = integers
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        self._opened: tuple[Path, Callable[[str], Any]] | None = None
        self._values_left = 0.0
        for path in _weight_files(files, names):
            shapes = self._open(path)
            if repeated := sorted(self.shapes.keys() & shapes.keys()):
                notice(
                    f"{repeated[0]} is in both {self._paths[repeated[0]].name} and {path.name}. "
                    "The later shard's tensors count, as in transformers."
                )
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
        """Part of a tensor, in its stored dtype."""
        path = self._paths[key]
        if self._opened is None or self._opened[0] != path or self._values_left <= 0:
            self._open(path)
        assert self._opened
        part = self._opened[1](key)[index]
        self._values_left -= part.numel()
        return part.detach()

    def _open(self, path: Path) -> dict[str, tuple[int, ...]]:
        self._opened = None
        self._values_left = _VALUES_PER_OPENING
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


def weight_names(config: dict[str, Any]) -> tuple[str, ...]:
    """The files to look for, in order. A config may name its own."""
    name = config.get("transformers_weights")
    if name is None:
        return WEIGHT_FILES
    if not is_inside(str(name)) or not str(name).removesuffix(INDEX).endswith(".safetensors"):
        raise unsupported("transformers_weights", name, "a safetensors file or index beside it")
    return (name,)


def _weight_files(files: Files, names: tuple[str, ...]) -> list[Path]:
    # A name that the config gave stands for that one file.
    suffixes = ("", INDEX) if len(names) > 1 else ("",)
    for name in (name + suffix for name in names for suffix in suffixes):
        if path := files.find(name):
            paths = _shards(files, path) if name.endswith(INDEX) else [path]
            _notify_other_weights(files, names, path, paths)
            return paths
    raise NotFound(
        f"{files.source.location} has no {' or '.join(names)}, whole or in "
        "shards. Name a checkpoint in the transformers format."
    )


def _shards(files: Files, index: Path) -> list[Path]:
    """As in transformers, the index only lists the files. What they hold decides the rest."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise EdgellmError(f"{index} has no weight_map. Download it again.")
    paths = []
    for name in sorted(set(map(str, places.values()))):
        if not is_inside(name) or not (path := files.find(name)):
            raise EdgellmError(f"{files.source.location} lacks the shard {name}. Fetch it again.")
        paths.append(path)
    return paths


def _notify_other_weights(
    files: Files, names: tuple[str, ...], found: Path, used: list[Path]
) -> None:
    """Saving into a folder again can leave an earlier model's files there."""
    if files.source.kind != "folder":
        return
    usual = WEIGHT_FILES if len(names) == 1 else names
    kinds = (f"{Path(name).stem}*{Path(name).suffix}" for name in usual)
    others = {path for kind in kinds for path in found.parent.glob(kind)} - set(used)
    if others:
        ignored = first_few([path.name for path in sorted(others)], 1)
        notice(f"The weights come from {found}, as in transformers, ignoring {ignored} beside it.")
