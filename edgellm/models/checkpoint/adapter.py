"""Merging a PEFT LoRA adapter into a checkpoint's tensors as they are read."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

import msgspec
from torch import Tensor

from edgellm.errors import EdgellmError
from edgellm.models.checkpoint.files import ADAPTER_CONFIG, Files
from edgellm.models.checkpoint.mapping import find_key
from edgellm.models.checkpoint.shards import Index, Shards, Tensors
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.weighted import Linear
from edgellm.models.weights import matrices

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.base_layer)?"
    r"(?:\.lora_(?P<table>embedding_)?(?P<factor>[AB]))?(?:\.(?P<leaf>weight|bias))?"
)
# These only steer training, or say what the adapter's tensors show anyway.
_HARMLESS = """auto_mapping base_model_name_or_path revision task_type inference_mode peft_version r
    rank_pattern target_modules exclude_modules layers_to_transform layers_pattern lora_dropout
    fan_in_fan_out bias modules_to_save megatron_core qalora_group_size runtime_config eva_config
    ensure_weight_tying"""
# The others change the base weights before training, and the adapter does not hold that change.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class _Settings(msgspec.Struct):
    peft_type: str = "LORA"
    lora_alpha: Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)] = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True


@dataclass(frozen=True)
class _Update:
    """The tensor gains left @ right, times `scale`."""

    left: str
    right: str
    scale: float
    transposed: bool


class Adapter:
    def __init__(self, files: Files) -> None:
        given = files.read_json(ADAPTER_CONFIG) or {}
        try:
            self._settings = settings = msgspec.convert(given, _Settings)
            self._alphas = [
                (re.compile(rf"(.*\.)?({pattern})"), alpha)
                for pattern, alpha in (settings.alpha_pattern or {}).items()
            ]
        except (msgspec.ValidationError, re.error) as error:
            raise EdgellmError(f"{ADAPTER_CONFIG} has a bad value: {error}. Mend it.") from error
        refused = ["peft_type"] if settings.peft_type != "LORA" else []
        refused += ["init_lora_weights"] if settings.init_lora_weights not in _PLAIN_STARTS else []
        known = {*_HARMLESS.split(), *_Settings.__struct_fields__}
        for name in refused + [
            name for name, value in given.items() if value and name not in known
        ]:
            raise EdgellmError(
                f"{ADAPTER_CONFIG} sets {name} to {given[name]!r:.60}, which edgellm lacks. Merge "
                "the adapter with PEFT's merge_and_unload, and export the result."
            )
        self._tensors = Shards(files, _FILES)

    def merged(self, base: Tensors, model: LanguageModel) -> Tensors:
        merged = _Merged(base, self._tensors)
        names = (model.table_name, model.head_name)
        table, head = (find_key(model, base, name) for name in names)
        if model.head_name not in matrices(model) and bool(table) != bool(head):
            merged.split_tied(table or head or "", names[bool(table)])
        transposed = {
            n for n, m in matrices(model).items() if isinstance(m, Linear) and m.transposed
        }

        for key, shape in self._tensors.shapes.items():
            parts = _KEY.fullmatch(key)
            assert parts, "the pattern takes any name"
            name = parts["module"] + (
                f".{parts['leaf'] or 'weight'}" if parts["factor"] or parts["leaf"] else ""
            )
            if any(re.fullmatch(keys, name) for _, keys in model.towers):
                continue
            ours = next(
                (name.removeprefix(p) for p in model.key_prefixes if name.startswith(p)), name
            )
            target = name if name in merged.shapes else find_key(model, merged, ours)
            if target is None:
                raise _foreign(f"it has {key}, and the checkpoint has no {name}")
            if parts["factor"]:
                update = self._update(
                    key, parts["module"], bool(parts["table"]) or ours in transposed
                )
                shape = (
                    self._tensors.shapes[update.left][0],
                    self._tensors.shapes[update.right][1],
                )
                shape = shape[::-1] if update.transposed else shape
                merged.updates[target] = update
            else:
                merged.replaced[target] = key
            if shape != merged.shapes[target]:
                raise _foreign(
                    f"{key} is for {list(shape)}, and {name} is {list(merged.shapes[target])}"
                )
        return merged

    def _update(self, key: str, module: str, transposed: bool) -> _Update:
        right, left = (re.sub(r"[AB](?=(\.weight)?$)", factor, key) for factor in "AB")
        first, second = (self._tensors.shapes.get(name, ()) for name in (left, right))
        if len(first) != 2 or len(second) != 2 or not 0 < first[1] == second[0]:
            raise _foreign(f"{left} and {right} are not two factors of one matrix")
        alphas = (alpha for pattern, alpha in self._alphas if pattern.fullmatch(module))
        rank = math.sqrt(first[1]) if self._settings.use_rslora else first[1]
        return _Update(left, right, next(alphas, self._settings.lora_alpha) / rank, transposed)


def _foreign(cause: str) -> EdgellmError:
    return EdgellmError(
        f"The adapter does not fit this model: {cause}. Name the model that it was trained on."
    )


class _Merged:
    def __init__(self, base: Tensors, adapter: Tensors) -> None:
        self._base, self._adapter, self.shapes = base, adapter, dict(base.shapes)
        self._aliases: dict[str, str] = {}
        self.replaced: dict[str, str] = {}
        self.updates: dict[str, _Update] = {}

    def split_tied(self, saved: str, other: str) -> None:
        """An adapter may change the table or the head alone. Equal ones are stored once."""
        self._aliases[other], self.shapes[other] = saved, self.shapes[saved]

    def read(self, key: str, index: Index) -> Tensor:
        if key in self.replaced:
            part = self._adapter.read(self.replaced[key], index)
        else:
            part = self._base.read(self._aliases.get(key, key), index)
        if update := self.updates.get(key):
            indices = index if isinstance(index, tuple) else (index,)
            rows, columns = (*indices, slice(None))[:2][:: -1 if update.transposed else 1]
            left = self._adapter.read(update.left, (rows,))
            change = left @ self._adapter.read(update.right, (slice(None), columns))
            part += update.scale * (change.T if update.transposed else change)
        return part
