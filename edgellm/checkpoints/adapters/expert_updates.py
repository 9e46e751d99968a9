"""LoRA on a layer's experts, which transformers stacks into one parameter for each projection."""

import re

from torch import Tensor

from edgellm.checkpoints.adapters.config import AdapterConfig, unsupported_option
from edgellm.checkpoints.adapters.overlay import Overlay
from edgellm.checkpoints.adapters.updates import ALL, Factors, Lazy, lora_scale
from edgellm.checkpoints.mapping import find_key
from edgellm.checkpoints.shards import Index
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.experts import ExpertMatrix
from edgellm.models.weights import matrices


def update_experts(
    tensors: Overlay, model: LanguageModel, factors: Factors, config: AdapterConfig, module: str
) -> None:
    left, right = factors["lora_B"], factors["lora_A"]
    outputs, inputs = (left @ right).shape
    # PEFT's keys name the module and not the parameter, so the shape tells which one is meant.
    stacks = [
        (name.removesuffix(".weight"), stack)
        for name, stack in matrices(model).items()
        if type(stack) is ExpertMatrix
        and module.endswith(".experts")
        and re.findall(r"\d+", name) == re.findall(r"\d+", module)
        and (outputs, inputs) == (len(stack.parts) * stack.outputs, stack.weight.shape[1])
        and right.shape[0] % stack.count == 0
    ]
    if len(stacks) != 1 or config.base_init or "lora_B.bias" in factors:
        raise unsupported_option("target_parameters", config.target_parameters)
    path, stack = stacks[0]
    rank = right.shape[0] // stack.count
    scale = lora_scale(config, f"{module}.{path.rpartition('.')[2]}", rank)

    def expert_delta(expert: int, first: int = 0, count: int = outputs) -> Lazy:
        def block(rows: slice, columns: slice) -> Tensor:
            start, stop, _ = rows.indices(count)
            # The experts are interleaved in B's columns, and follow one another in A's rows.
            up = left.block(slice(first + start, first + stop), slice(expert, None, stack.count))
            return up @ right.block(slice(expert * rank, (expert + 1) * rank), columns)

        return Lazy((count, inputs), block)

    separate, stacked = stack.layouts(path, "weight")
    for index, piece in enumerate(separate):
        if key := find_key(model, tensors, piece.key):
            expert, part = divmod(index, len(stack.parts))
            delta = expert_delta(expert, part * stack.outputs, stack.outputs)
            tensors.put_matrix(key, tensors.matrix(key).plus(delta, scale))
    if key := find_key(model, tensors, stacked[0].key):
        read = tensors.reader(key)

        def read_expert(index: Index) -> Tensor:
            match index:
                case int(expert), slice() as rows:
                    return read(index) + scale * expert_delta(expert).block(rows, ALL)
            raise AssertionError("a stack is read by expert and rows")

        tensors.put(key, tensors.shapes[key], read_expert)
