"""A model's sizes and costs, from its graph of ops and their schemas."""

from collections.abc import Iterator
from dataclasses import dataclass

from edgellm.bundle.state import KvState, StateSpec
from edgellm.models.language_model import LanguageModel
from edgellm.models.reference.trace import OpCall, Trace
from edgellm.models.weights import matrices, tensors

# Measured on the CPU: copies of the widest matmul's inputs and outputs, and of the widest tensor.
_MATMUL_COPIES = 2.5
_TENSOR_COPIES = 6.5


@dataclass(frozen=True)
class Matmul:
    weight: str
    columns: int
    read: int  # how many of the weight's values one token is multiplied with
    in_prefill: bool
    in_decode: bool


@dataclass(frozen=True)
class CachedAttention:
    layer: int
    heads: int
    keys: KvState
    values: KvState
    writer: int  # the layer that fills this cache
    in_prefill: bool
    biased: bool  # by distance, as with ALiBi


class ModelStats:
    def __init__(self, trace: Trace, model: LanguageModel) -> None:
        self._trace = trace
        self._tensors = tensors(model)
        self.calls = calls = trace.calls
        self.ops = {call.schema.name for call in calls}
        # Each tensor's values, without the padding of experts.
        self.sizes = {name: tensor.numel() for name, tensor in self._tensors.items()}
        self.sizes |= {name: matrix.size for name, matrix in matrices(model).items()}
        self.matmuls = [matmul for call in calls for matmul in self._matmuls(call)]
        self.lookups = {name for call in calls if not call.flops(1) for name in call.weights}
        # Both give a layer, by the state's name.
        self.last_readers = {spec.name: call.layer for call in calls for spec in call.state}
        self._writers = {s.name: c.layer for c in calls if c.schema.state for s in c.state}
        self.attention = [self._attention(call) for call in self.calls_to("attention")]

    def calls_to(self, op: str) -> list[OpCall]:
        return [call for call in self.calls if call.schema.name == op]

    @property
    def scratch_per_token(self) -> int:
        """The bytes that each token of a step takes while it runs."""
        widths = [m.read // m.columns + m.columns for m in self.matmuls if m.in_prefill]
        if self._trace.widest_row > 4 * max(widths, default=0):
            return int(_TENSOR_COPIES * self._trace.widest_row)
        return int(_MATMUL_COPIES * 4 * max(widths))

    def _matmuls(self, call: OpCall) -> Iterator[Matmul]:
        """Each value that is read costs a multiplication and an addition."""
        total = sum(self.sizes[name] for name in call.weights)
        for name in call.weights if call.flops(1) else ():
            read = self.sizes[name] * call.flops(1) // (2 * total)
            yield Matmul(name, self._tensors[name].shape[1], read, call.in_prefill, call.in_decode)

    def _attention(self, call: OpCall) -> CachedAttention:
        keys, values = (spec for spec in call.state if isinstance(spec, KvState))
        heads = call.args.q.shape[1] // keys.head_size
        writer = self._writers[keys.name]
        biased = call.args.buckets is not None
        return CachedAttention(call.layer, heads, keys, values, writer, call.in_prefill, biased)


def model_stats(model: LanguageModel, specs: tuple[StateSpec, ...]) -> ModelStats:
    return ModelStats(Trace(model, specs), model)
