"""What a model is made of, learned by running its definition on the meta device.

Nothing here knows a family: it watches which ops each layer calls, and on how many tokens.
"""

import inspect
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from edgellm.bundle.state import KvState, RecurrentState, StateSpec
from edgellm.models.language_model import LanguageModel
from edgellm.models.step import Step, empty_state
from edgellm.models.unsupported import not_a_model
from edgellm.models.weights import matrices
from edgellm.ops.registry import DEFINITIONS

_TOKENS = 5  # of which one is wanted, so a count of rows shows whether prefill skips an op
_SOURCE_TOKENS = 7
# Measured on the CPU: copies of the widest product's inputs and outputs, and of the widest tensor.
_PRODUCT_COPIES, _TENSOR_COPIES = 2.5, 6.5


@dataclass(frozen=True)
class Product:
    weight: Tensor
    read: int  # how many of its values one token meets
    in_prefill: bool  # whether it runs for tokens whose logits nobody asked for
    in_decode: bool = True  # and not only on an encoder-decoder's source


@dataclass(frozen=True)
class Attending:
    layer: int
    heads: int
    keys: KvState
    values: KvState
    writer: int  # the layer that fills this cache
    in_prefill: bool
    biased: bool  # by distance, as with ALiBi


@dataclass(frozen=True)
class AttendingInFull:
    layer: int | None  # None in the encoder of an encoder-decoder
    heads: int
    head_size: int


@dataclass(frozen=True)
class AttendingInPart:
    layer: int
    heads: int
    kv_heads: int
    head_size: int
    reach: int  # the cells that a token reads, or 0 for all
    stride: int = 1


@dataclass(frozen=True)
class Recurring:
    layer: int
    op: str
    state: RecurrentState
    heads: int | None


@dataclass(frozen=True)
class Routing:
    experts: int
    top: int


@dataclass
class ModelStats:
    products: list[Product] = field(default_factory=list)
    lookups: list[Tensor] = field(default_factory=list)
    attention: list[Attending] = field(default_factory=list)
    full_attention: list[AttendingInFull] = field(default_factory=list)
    sparse_attention: list[AttendingInPart] = field(default_factory=list)
    recurrences: list[Recurring] = field(default_factory=list)
    routing: dict[int, Routing] = field(default_factory=dict)  # by layer
    last_readers: dict[str, int] = field(default_factory=dict)  # the layer, by the state's name
    ops: set[str] = field(default_factory=set)
    sorts: bool = False
    widest_row: int = 0  # one token's bytes, in the widest tensor between ops

    @property
    def scratch_per_token(self) -> int:
        """The bytes that each token of a step takes while it runs."""
        own = (p for p in self.products if p.in_prefill)
        shapes = [(p.read // p.weight.shape[1], p.weight.shape[1]) for p in own]
        if self.widest_row > 4 * max(map(sum, shapes), default=0):
            return int(_TENSOR_COPIES * self.widest_row)
        return int(_PRODUCT_COPIES * 4 * max(map(sum, shapes)))


def model_stats(model: LanguageModel, specs: tuple[StateSpec, ...]) -> ModelStats:
    with torch.device("meta"):
        state = empty_state(specs, 1, _TOKENS)
        ids, wanted = torch.empty(_TOKENS, dtype=torch.int64), torch.empty(1, dtype=torch.int64)
        source = torch.empty(_SOURCE_TOKENS, dtype=torch.int64)
    source_step = Step(source, source, source, {}, source, source)
    sizes = {id(module.weight): module.size for module in matrices(model).values()}
    watcher = _Watcher({id(state[spec.name]): spec for spec in specs}, sizes)
    hooks = [layer.register_forward_pre_hook(watcher.next_layer) for layer in model.stack()]
    try:
        with watcher:
            # A copy, so that the first tensors stay alive and keep their ids.
            model(
                ids, Step(ids, ids, ids, dict(state), ids, ids, ids, (source, source_step)), wanted
            )
    except Exception as error:  # values that each look right may still not fit together
        raise not_a_model(error) from error
    finally:
        for hook in hooks:
            hook.remove()
    return watcher.stats


class _Watcher(TorchDispatchMode):
    def __init__(self, specs: dict[int, Any], sizes: dict[int, int]) -> None:
        super().__init__()
        self.stats, self._specs, self._layer = ModelStats(), specs, -1
        self._sizes, self._alive = sizes, list[object]()  # so that no id is used twice
        self._writers: dict[str, int] = {}

    def next_layer(self, *_: object) -> None:
        self._layer += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self._alive.append(result)
        if isinstance(result, Tensor) and result.shape[:1] == (_TOKENS,) and not op.is_view:
            self.stats.widest_row = max(self.stats.widest_row, result.nbytes // _TOKENS)
        self.stats.sorts |= op.overloadpacket is torch.ops.aten.sort
        if definition := DEFINITIONS.get(op):
            self.stats.ops.add(definition.__name__)
            held = (self._specs[id(x)].name for x in args if id(x) in self._specs)
            self.stats.last_readers.update(dict.fromkeys(held, self._layer))
            given = inspect.signature(definition).bind(*args, **(kwargs or {}))
            given.apply_defaults()
            self._note(definition.__name__, SimpleNamespace(**given.arguments), result)
        return result

    def _note(self, op: str, given: SimpleNamespace, result: Any) -> None:
        stats, specs, layer = self.stats, self._specs, self._layer
        match op:
            case "linear":
                rows, weight = len(given.x), given.weight
                product = Product(weight, weight.numel(), rows > 1, rows != _SOURCE_TOKENS)
                stats.products.append(product)
            case "experts":
                routing = stats.routing[layer] = Routing(given.count, given.expert_ids.shape[1])
                for weight in (given.up, given.down):
                    read = self._sizes[id(weight)] // routing.experts * routing.top
                    stats.products.append(Product(weight, read, len(given.x) == _TOKENS))
            case "embedding":
                stats.lookups.append(given.weight)
            case "causal_conv" | "selective_scan" | "modal_scan":
                heads = len(given.a) if op == "selective_scan" else None
                stats.recurrences.append(Recurring(layer, op, specs[id(given.state)], heads))
            case "store_kv":
                for old, new in zip((given.keys, given.values), result, strict=True):
                    spec = specs[id(new)] = specs[id(old)]
                    self._writers[spec.name] = layer
            case "store":
                specs[id(result)] = specs[id(given.cache)]
            case _ if op.endswith("attention"):
                self._note_attention(op, given, result)

    def _note_attention(self, op: str, given: SimpleNamespace, result: Any) -> None:
        stats, specs, layer = self.stats, self._specs, self._layer
        for_all, width = len(given.q) == _TOKENS, given.q.shape[1]
        if op == "attention":
            keys, values = specs[id(given.keys)], specs[id(given.values)]
            heads, writer = width // keys.head_size, self._writers[keys.name]
            biased = given.buckets is not None
            stats.attention.append(Attending(layer, heads, keys, values, writer, for_all, biased))
        elif op == "full_attention":
            own = AttendingInFull(layer if for_all else None, given.heads, width // given.heads)
            stats.full_attention.append(own)
        elif op == "projected_attention":
            size = given.head_size
            sizes = (
                width // size,
                given.k.shape[1] // size,
                size,
                given.key_projection.shape[1],
                1,
            )
            stats.sparse_attention.append(AttendingInPart(layer, *sizes))
        elif given.reach != 1:  # 1 marks a pool, or a rare use
            heads, stride = result[1].shape[1], getattr(specs.get(id(given.keys)), "stride", 1)
            sizes = (heads, given.keys.shape[1], width // heads, given.reach, stride)
            stats.sparse_attention.append(AttendingInPart(layer, *sizes))
