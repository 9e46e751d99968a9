"""Finding the checkpoint's tensor for each of an adapter's, and merging them as they are read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from edgellm.checkpoints.adapters.adapter import TOKEN_ROWS, Adapted, Adapter, Saved
from edgellm.checkpoints.adapters.config import unsupported_option
from edgellm.checkpoints.adapters.expert_updates import update_experts
from edgellm.checkpoints.adapters.overlay import Overlay
from edgellm.checkpoints.adapters.updates import (
    Factors,
    Lazy,
    Mismatch,
    lora_scale,
    resized,
    updated,
    with_rows,
)
from edgellm.checkpoints.mapping import (
    STACK_TABLE,
    expected_shapes,
    find_key,
    has_distinct_head,
    has_tied_embeddings,
    possible_keys,
    unprefixed,
)
from edgellm.checkpoints.shards import Tensors
from edgellm.errors import EdgellmError, notice
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.weighted import Linear
from edgellm.models.weights import matrices


def merged(base: Tensors, adapter: Adapter, model: LanguageModel) -> Tensors:
    """`model` is built from the adapter's `model_config`."""
    merge = _Merge(base, adapter, model)
    for tensor in sorted(adapter.saved, key=lambda tensor: tensor.is_copy):
        merge.replace(tensor)
    if adapter.resizes:
        merge.resize_vocabulary()
    for adapted in sorted(adapter.adapted, key=lambda adapted: TOKEN_ROWS not in adapted.keys):
        with _about(adapted.module):
            merge.update(adapted)
    if keys := [key for key, ids in merge.untrained.items() if ids]:
        notice(
            f"The adapter adds tokens, and lacks some of their rows of {' or '.join(keys)}. "
            "Those get the mean of the old rows, as in transformers' resize_token_embeddings."
        )
    return merge.tensors


@contextmanager
def _about(module: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as error:
        raise EdgellmError(
            f"The adapter does not fit this model: its {module} {error}. Name the model that it "
            "was trained on."
        ) from error


def _renamed_keys(base: Tensors, model: LanguageModel) -> dict[str, str]:
    """The checkpoint's keys, by the names that transformers gives them as it loads."""
    rules = get_checkpoint_conversion_mapping(model.config_class.model_type) or []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return {unprefixed(model, rename_source_key(k, renamings, [])[0]): k for k in base.shapes}


class _Merge:
    def __init__(self, base: Tensors, adapter: Adapter, model: LanguageModel) -> None:
        self.tensors = Overlay(base)
        self._adapter = adapter
        self._config = adapter.config
        self._model = model
        self._matrices = matrices(model)
        self._table_keys = set(possible_keys(model, model.table_name))
        self._by_name_in_memory = _renamed_keys(base, model)
        self.untrained: dict[str, set[int]] = {}  # the new rows of each table that have no value
        # An adapter may change a tied table or head alone, so each gets a key. If they come out
        # equal, they are stored once.
        self._tied: dict[str, str] = {}
        if has_tied_embeddings(model) and not has_distinct_head(model, base):
            table, head = (find_key(model, base, n) for n in (model.table_name, model.head_name))
            if saved := table or head:
                table, head = table or model.table_name, head or model.head_name
                self._tied = {table: head, head: table}
                for key in self._tied:
                    self.tensors.put(key, base.shapes[saved], self.tensors.reader(saved))
        self._saved = {(self._target(s.name), s.is_copy) for s in adapter.saved}

    def _target(self, name: str) -> str | None:
        """The checkpoint's key for a tensor, by the name that transformers gives it in memory."""
        model = self._model
        for ours in (model.table_name, model.head_name):
            if name in possible_keys(model, ours):
                return find_key(model, self.tensors, ours)
        if name in self.tensors.shapes:
            return name
        bare = unprefixed(model, name)
        return self._by_name_in_memory.get(bare) or find_key(model, self.tensors, bare)

    def _refuse_one_stacks_table(self, name: str) -> None:
        is_table = STACK_TABLE.fullmatch(name) or name in self._table_keys
        if is_table and self._model.task == "text2text":
            raise unsupported_option("a module to train", name.removesuffix(".weight"))

    def replace(self, saved: Saved) -> None:
        if saved.is_copy:
            self._refuse_one_stacks_table(saved.name)
        # Without a key, it is a new head, or a tensor that the model ignores.
        key = self._target(saved.name) or saved.name
        tied = self._tied.get(key)
        shared = [tied] if tied and not saved.is_copy and (tied, False) not in self._saved else []
        source = self._adapter.tensors
        for target in (key, *shared):
            self.tensors.put(target, source.shapes[saved.key], source.reader(saved.key))

    def resize_vocabulary(self) -> None:
        """What depends on the vocabulary, and was not saved at its new size, is cut or padded."""
        model, size = self._model, self._model.vocab_size
        table = (size, self._matrices[model.table_name].weight.shape[1]) if self._tied else ()
        shapes = {
            find_key(model, self.tensors, name): shape
            for name, shape in expected_shapes(model).items()
            if size in shape
        }
        for key, shape in (shapes | dict.fromkeys(self._tied, table)).items():
            if key is None or self.tensors.shapes[key] == shape:
                continue
            with _about(key):
                matrix = self.tensors.matrix(key)
            if shape == (1, size):
                bias = resized(matrix.transposed, size, zeros=True)  # on the logits
                self.tensors.put_matrix(key, bias.transposed)
                continue
            self.tensors.put_matrix(key, resized(matrix, size))
            if len(shape) == 2:
                self.untrained[key] = set(range(matrix.shape[0], size))

    def update(self, adapted: Adapted) -> None:
        model, module = self._model, adapted.module
        name = f"{module}.weight"
        if any(re.fullmatch(keys, name) for _, keys in model.towers):
            return
        factors = Factors({r: self._adapter.tensors.matrix(k) for r, k in adapted.keys.items()})
        key = self._target(name)
        if key is None and self._config.target_parameters:
            update_experts(self.tensors, model, factors, self._config, module)
        elif key is None and not re.fullmatch(model.unused_keys, name):
            raise Mismatch("is not in the checkpoint")
        elif key and TOKEN_ROWS in factors:
            self._train_tokens(key, module, factors[TOKEN_ROWS])
        elif key:
            self._refuse_one_stacks_table(name)
            self._update_matrix(key, module, factors)

    def _train_tokens(self, key: str, module: str, rows: Lazy) -> None:
        ids, targets = self._config.tokens_of(module), [key]
        modules = (a.module for a in self._adapter.adapted if TOKEN_ROWS in a.keys)
        trained = {self._target(f"{other}.weight") for other in modules}
        head = self._tied.get(key) if f"{module}.weight" in self._table_keys else None
        if head and head not in trained and (head, True) not in self._saved:
            targets.append(head)
        for target in targets:
            self.tensors.put_matrix(target, with_rows(self.tensors.matrix(target), ids, rows))
            self.untrained.get(target, set()).difference_update(ids)

    def _update_matrix(self, key: str, module: str, factors: Factors) -> None:
        config = self._config
        name = f"{module}.weight"
        layer = self._matrices.get(unprefixed(self._model, name))
        is_table = "lora_embedding_A" in factors
        if config.base_init and key in self._tied and not is_table:  # it changes the table too
            raise unsupported_option("init_lora_weights", f"{config.base_init} on a tied head")
        # PEFT treats a router as a parameter, and matches its patterns against that name.
        is_parameter = any(f".{name}".endswith(f".{p}") for p in config.target_parameters or ())
        path = name if is_parameter else module
        stored = self.tensors.matrix(key)
        if is_table or (isinstance(layer, Linear) and layer.transposed):
            matrix = updated(stored.transposed, factors, config, path).transposed
        else:
            matrix = updated(stored, factors, config, path)
        self.tensors.put_matrix(key, matrix)

        bias = self._target(f"{module}.bias")
        if added := factors.get("lora_B.bias"):
            if bias is None:
                way_out = f"{module} has no bias to add it to. Train without lora_bias."
                raise unsupported_option("lora_bias", True, way_out)
            scale = lora_scale(config, path, factors["lora_A"].shape[0])
            self.tensors.put_matrix(bias, self.tensors.matrix(bias).plus(added, scale))
        if bias and (scales := factors.get("ia3_l")) and scales.shape[1] == 1:  # on the outputs
            self.tensors.put_matrix(bias, self.tensors.matrix(bias).combined(scales, Tensor.mul))
