"""Which tensors on disk make up each of the model's tensors."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from edgellm.checkpoints.shards import Tensors
from edgellm.errors import EdgellmError
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.encoder import OLD_NORMS
from edgellm.models.layers.weighted import Derived, Matrix, Piece
from edgellm.models.weights import row_slices, tensors

_WITH_HEADS = {"text-generation", "text2text", "fill-mask"}
# An encoder-decoder may save its shared table again for each of its stacks.
STACK_TABLE = re.compile(r"(model\.)?(en|de)coder\.embed_tokens\.weight")


def _renamed(model: LanguageModel, name: str) -> list[str]:
    """Our name, then that name after each of the family's `key_renames`."""
    names = [name]
    for pattern, replacement in model.key_renames:
        names.append(re.sub(pattern, replacement, names[-1]))
    return list(dict.fromkeys(names))


def possible_keys(model: LanguageModel, name: str) -> Iterator[str]:
    names = _renamed(model, name)
    names += [re.sub(*old, names[-1]) for old in OLD_NORMS if "LayerNorm" in names[-1]]
    return (prefix + renamed for renamed in names for prefix in model.key_prefixes)


def find_key(model: LanguageModel, shards: Tensors, name: str) -> str | None:
    return next((key for key in possible_keys(model, name) if key in shards.shapes), None)


def unprefixed(model: LanguageModel, key: str) -> str:
    return next((key.removeprefix(p) for p in model.key_prefixes if key.startswith(p)), key)


def has_tied_embeddings(model: LanguageModel) -> bool:
    return model.task in _WITH_HEADS and model.head_name not in tensors(model)


def has_distinct_head(model: LanguageModel, shards: Tensors) -> bool:
    """Whether a model built as tied meets a head that differs from its table.

    transformers then keeps both, whatever the config says, and so do we.
    """
    table, head = (find_key(model, shards, name) for name in (model.table_name, model.head_name))
    return bool(has_tied_embeddings(model) and table and head and _differ(shards, table, head))


def check_shared_table(model: LanguageModel, shards: Tensors) -> None:
    """transformers would give each stack its own table, and our encoder-decoders have one."""
    table = find_key(model, shards, model.table_name)
    for key in filter(STACK_TABLE.fullmatch, shards.shapes):
        if model.task == "text2text" and table and key != table and _differ(shards, table, key):
            raise EdgellmError(
                f"{key} differs from {table}. edgellm lacks encoder-decoders with separate "
                "embedding tables. Use a checkpoint in which they are tied."
            )


def slices_of(shape: tuple[int, ...]) -> Iterator[slice]:
    return (slice(*rows) for rows in row_slices(torch.empty(shape, device="meta")))


def _differ(shards: Tensors, first: str, second: str) -> bool:
    shape = shards.shapes[first]
    if shape != shards.shapes[second] or len(shape) != 2 or 0 in shape:
        return True
    parts = slices_of(shape)
    return any(not torch.equal(shards.read(first, p), shards.read(second, p)) for p in parts)


class CheckpointWeights:
    """Refuses a checkpoint that lacks a tensor, or has one of another shape."""

    def __init__(self, model: LanguageModel, shards: Tensors) -> None:
        self._model = model
        self._shards = shards
        self._tied = model.head_name not in tensors(model)
        self._computed: dict[str, Tensor] = {}
        self._derived: dict[str, Derived] = {}
        self._pieces: dict[str, list[Piece]] = {}
        for name, module, leaf, layouts in _layouts(model):
            computed = getattr(module, "computed", {})
            if leaf in getattr(module, "if_absent", {}) and not find_key(model, shards, name):
                computed = vars(module)["if_absent"] | computed
            if leaf in computed:
                self._computed[name] = computed[leaf]
                continue
            if isinstance(module, Derived):
                self._derived[name] = module
            self._pieces[name] = self._find_layout(layouts)

        self.towers_left_out: set[str] = set()
        self.unexpected_keys: list[str] = []
        used = {piece.key for pieces in self._pieces.values() for piece in pieces}
        unused = shards.shapes.keys() - used
        for key in sorted(unused - {find_key(model, shards, model.head_name)}):
            if towers := [name for name, keys in model.towers if re.fullmatch(keys, key)]:
                self.towers_left_out.update(towers)
            elif not re.fullmatch(model.unused_keys, key):
                self.unexpected_keys.append(key)

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        if name in self._computed:
            return self._computed[name][start:stop]
        pieces = self._pieces[name]
        if module := self._derived.get(name):
            sources = (self._shards.read(piece.key, slice(None)) for piece in pieces)
            return module.derive(dict(zip(module.sources, sources, strict=True)))[start:stop]
        starts = list(accumulate((piece.rows + piece.padding for piece in pieces), initial=0))
        parts = [
            self._read(pieces[i], max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i])
            for i in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, piece: Piece, start: int, stop: int) -> Tensor:
        rows = slice(*(piece.first + min(row, piece.rows) for row in (start, stop)))
        part = self._shards.read(piece.key, (*piece.within, rows))
        part = part.T.contiguous() if piece.transposed else part
        if missing := stop - start - len(part):
            return torch.cat([part, part.new_zeros(missing, *part.shape[1:])])
        return part

    def _find_layout(self, layouts: list[list[Piece]]) -> list[Piece]:
        present = (each for each in layouts if find_key(self._model, self._shards, each[0].key))
        found = next(present, None)
        if found is None and len(layouts) > 1:
            raise self._lacking(*(pieces[0] for pieces in layouts))
        return [self._find(piece) for piece in found or layouts[0]]

    def _lacking(self, *alternatives: Piece) -> EdgellmError:
        names = " or ".join(_renamed(self._model, piece.key)[-1] for piece in alternatives)
        return EdgellmError(
            f"The checkpoint lacks {names}. Check that it is a whole language model, "
            "with its own config.json."
        )

    def _find(self, piece: Piece) -> Piece:
        """The piece, under its name on disk."""
        model = self._model
        key = find_key(model, self._shards, piece.key)
        if key is None and self._tied and piece.key == model.table_name:
            # Any of a tied table's names may be the one saved.
            key = next(filter(STACK_TABLE.fullmatch, self._shards.shapes), None)
            key = key or find_key(model, self._shards, model.head_name)
        if key is None:
            raise self._lacking(piece)
        if self._shards.shapes[key] != piece.shape:
            raise EdgellmError(
                f"{key} has the shape {list(self._shards.shapes[key])}, but config.json gives "
                f"{list(piece.shape)}. Use the config that was saved with these weights."
            )
        return replace(piece, key=key)


def expected_shapes(model: LanguageModel) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint must have, by our names, before any of the `key_renames`."""
    return {
        piece.key: piece.shape
        for _, module, leaf, layouts in _layouts(model)
        if leaf not in getattr(module, "computed", {})
        for piece in layouts[0]
    }


def _layouts(model: LanguageModel) -> Iterator[tuple[str, nn.Module, str, list[list[Piece]]]]:
    """Each tensor's name, module and attribute, and the ways in which a checkpoint may hold it."""
    for name, tensor in tensors(model).items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, Matrix | Derived):
            yield name, module, leaf, list(module.layouts(path, leaf))
        else:
            yield name, module, leaf, [[Piece(name, tuple(tensor.shape), len(tensor))]]
