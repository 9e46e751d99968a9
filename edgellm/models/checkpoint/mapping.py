"""Which tensors on disk make up each of the model's own."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from edgellm.errors import EdgellmError
from edgellm.models.causal_lm import CausalLM
from edgellm.models.checkpoint.shards import Shards
from edgellm.models.layers.weighted import Linear
from edgellm.models.weights import row_slices, tensors

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class _Part:
    key: str
    rows: int
    transposed: bool


def _key(model: CausalLM, shards: Shards, name: str) -> str | None:
    return next((p + name for p in model.key_prefixes if p + name in shards.shapes), None)


def has_distinct_head(model: CausalLM, shards: Shards) -> bool:
    """Whether a model built as tied meets a head that differs from its table.

    transformers then keeps both, whatever the config says, and so do we.
    """
    own = tensors(model)
    table, head = _key(model, shards, model.table_name), _key(model, shards, _HEAD)
    if _HEAD in own or not table or not head:
        return False
    parts = (slice(*rows) for rows in row_slices(own[model.table_name]))
    return any(not torch.equal(shards.read(table, p), shards.read(head, p)) for p in parts)


class CheckpointWeights:
    """Refuses a checkpoint that lacks a tensor, has one too many, or has one of another shape."""

    def __init__(self, model: CausalLM, shards: Shards) -> None:
        self._model, self._shards = model, shards
        self._tied = _HEAD not in tensors(model)
        self._computed: dict[str, Tensor] = {}
        self._parts: dict[str, list[_Part]] = {}
        for name, tensor in tensors(model).items():
            path, _, leaf = name.rpartition(".")
            computed = getattr(model.get_submodule(path), "computed", {})
            if leaf in computed:
                self._computed[name] = computed[leaf]
            else:
                self._parts[name] = self._find_parts(path, leaf, tensor)

        self.towers_left_out: set[str] = set()
        used = {part.key for parts in self._parts.values() for part in parts}
        for key in sorted(shards.shapes.keys() - used - {_key(model, shards, _HEAD)}):
            if towers := [name for name, keys in model.towers if re.fullmatch(keys, key)]:
                self.towers_left_out.update(towers)
            elif not re.fullmatch(model.unused_keys, key):
                raise EdgellmError(
                    f"The checkpoint has {key}, for which a text generator with its config.json "
                    "has no place. Check that it is a causal language model, with its own config."
                )

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._computed:
            return self._computed[name][start:stop]
        pieces = []
        for part in self._parts[name]:
            if start < part.rows and stop > 0:
                rows = slice(max(start, 0), min(stop, part.rows))
                piece = self._shards.read(
                    part.key, (slice(None), rows) if part.transposed else rows
                )
                pieces.append(piece.T.contiguous() if part.transposed else piece)
            start, stop = start - part.rows, stop - part.rows
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _find_parts(self, path: str, leaf: str, tensor: Tensor) -> list[_Part]:
        module = self._model.get_submodule(path)
        rows, transposed = {path: len(tensor)}, False
        if isinstance(module, Linear):
            transposed = module.transposed and leaf == "weight"
            parent = path.rpartition(".")[0]
            rows = {f"{parent}.{name}": count for name, count in module.parts.items()} or rows

        parts = []
        for part_path, count in rows.items():
            key = self._find(f"{part_path}.{leaf}")
            shape = (count, *tensor.shape[1:])[:: -1 if transposed else 1]
            if self._shards.shapes[key] != shape:
                raise EdgellmError(
                    f"{key} has the shape {list(self._shards.shapes[key])}, but config.json gives "
                    f"{list(shape)}. Use the config that was saved with these weights."
                )
            parts.append(_Part(key, count, transposed))
        return parts

    def _find(self, name: str) -> str:
        key = _key(self._model, self._shards, name)
        if key is None and self._tied and name == self._model.table_name:
            key = _key(self._model, self._shards, _HEAD)  # either name may be the one saved
        if key is None:
            raise EdgellmError(
                f"The checkpoint lacks {name}. Check that it is a whole causal language model, "
                "with its own config.json."
            )
        return key
