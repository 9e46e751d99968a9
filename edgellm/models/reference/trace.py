"""A model's graph of ops, recorded from one step on the meta device.

`torch.export` would give the same calls, but it takes minutes on the largest models.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from edgellm.bundle.state import StateSpec
from edgellm.models.language_model import LanguageModel
from edgellm.models.step import Step, empty_state
from edgellm.models.unsupported import not_a_model
from edgellm.models.weights import tensors
from edgellm.ops.schema import BY_OVERLOAD, Schema

# Only one token gets logits, so the length of an op's input shows which tokens it runs on.
_TOKENS = 5
_SOURCE_TOKENS = 7


@dataclass(frozen=True)
class OpCall:
    schema: Schema
    args: Any  # meta tensors and attributes, by name
    layer: int  # -1 before the first layer, and in an encoder-decoder's encoder
    weights: tuple[str, ...]  # the names of its matrices
    state: tuple[StateSpec, ...]  # what it reads or updates
    in_prefill: bool  # whether it runs for tokens that get no logits
    in_decode: bool  # and not only on an encoder-decoder's source

    @property
    def stride(self) -> int:
        """The tokens for each entry of its cache."""
        return max((getattr(spec, "stride", 1) for spec in self.state), default=1)

    def flops(self, context: int) -> int:
        """For one token, at the end of this context."""
        return self.schema.flops(self.args, context // self.stride)


class Trace(TorchDispatchMode):
    def __init__(self, model: LanguageModel, specs: tuple[StateSpec, ...]) -> None:
        super().__init__()
        self.calls: list[OpCall] = []
        self.widest_row = 0  # one token's bytes, in the widest tensor between ops
        self._layer = -1
        with torch.device("meta"):
            state = empty_state(specs, 1, _TOKENS)
            ids, source = (torch.empty(n, dtype=torch.int64) for n in (_TOKENS, _SOURCE_TOKENS))
        self._names = {tensor: name for name, tensor in tensors(model).items()}
        self._specs = {state[spec.name]: spec for spec in specs}
        source_step = Step(source, source, source, {}, source, source)
        step = Step(ids, ids, ids, state, ids, ids, ids, (source, source_step))
        try:
            with model.tapped(self._enter_layer), self:
                model(ids, step, ids[:1])
        except Exception as error:  # values that each look right may still not fit together
            raise not_a_model(error) from error

    def _enter_layer(self, x: Tensor, layers_before: int) -> Tensor:
        self._layer = layers_before
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.shape[:1] == (_TOKENS,) and not op.is_view:
            self.widest_row = max(self.widest_row, result.nbytes // _TOKENS)
        if schema := BY_OVERLOAD.get(op):
            named = schema.bind(args, kwargs)
            weights = tuple(self._names[getattr(named, name)] for name in schema.weights)
            state = tuple(self._specs[x] for x in args if x in self._specs)
            phases = (len(args[0]) > 1, len(args[0]) != _SOURCE_TOKENS)
            self.calls.append(OpCall(schema, named, self._layer, weights, state, *phases))
            outputs = result if isinstance(result, tuple) else (result,)
            for name, index in schema.state.items():
                if spec := self._specs.get(getattr(named, name)):
                    self._specs[outputs[index]] = spec
        return result
