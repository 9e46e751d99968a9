"""What a model is made of, learned by running its definition on the meta device.

Nothing here knows a family: it watches which ops each layer calls, and on how many tokens.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from edgellm.bundle.manifest import KvState, RecurrentState, StateSpec
from edgellm.models.language_model import LanguageModel
from edgellm.models.ops.registry import DEFINITIONS
from edgellm.models.step import Step, empty_state
from edgellm.models.unsupported import not_a_model
from edgellm.models.weights import matrices

_TOKENS = 5  # of which one is wanted, so a count of rows shows whether prefill skips an op
_SOURCE_TOKENS = 7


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
class Anatomy:
    products: list[Product] = field(default_factory=list)
    lookups: list[Tensor] = field(default_factory=list)
    attention: list[Attending] = field(default_factory=list)
    full_attention: list[AttendingInFull] = field(default_factory=list)
    sparse_attention: list[AttendingInPart] = field(default_factory=list)
    recurrences: list[Recurring] = field(default_factory=list)
    routing: dict[int, Routing] = field(default_factory=dict)  # by layer
    last_readers: dict[str, int] = field(default_factory=dict)  # the layer, by the state's name
    ops: set[str] = field(default_factory=set)


def dissect(model: LanguageModel, specs: tuple[StateSpec, ...]) -> Anatomy:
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
    return watcher.anatomy


class _Watcher(TorchDispatchMode):
    def __init__(self, specs: dict[int, Any], sizes: dict[int, int]) -> None:
        super().__init__()
        self.anatomy, self._specs, self._layer = Anatomy(), specs, -1
        self._sizes, self._alive = sizes, list[object]()  # so that no id is used twice
        self._writers: dict[str, int] = {}

    def next_layer(self, *_: object) -> None:
        self._layer += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours, result = torch.ops.edgellm, op(*args, **(kwargs or {}))
        if op in DEFINITIONS:
            self.anatomy.ops.add(DEFINITIONS[op].__name__)
            held = (self._specs[id(x)].name for x in args if id(x) in self._specs)
            self.anatomy.last_readers.update(dict.fromkeys(held, self._layer))
        self._alive.append(result)
        if op is ours.linear.default:
            rows = len(args[0])
            product = Product(args[1], args[1].numel(), rows > 1, rows != _SOURCE_TOKENS)
            self.anatomy.products.append(product)
        elif op is ours.full_attention.default:
            layer, heads = self._layer if len(args[0]) == _TOKENS else None, args[8]
            self.anatomy.full_attention.append(
                AttendingInFull(layer, heads, args[0].shape[1] // heads)
            )
        elif op is ours.experts.default:
            routing = self.anatomy.routing[self._layer] = Routing(args[5], args[1].shape[1])
            for weight in args[3:5]:
                read = self._sizes[id(weight)] // routing.experts * routing.top
                self.anatomy.products.append(Product(weight, read, len(args[0]) == _TOKENS))
        elif op in {ours.causal_conv.default, ours.selective_scan.default, ours.modal_scan.default}:
            name = op.__name__.removesuffix(".default")
            own_heads = len(args[4]) if name == "selective_scan" else None
            recurring = Recurring(self._layer, name, self._specs[id(args[1])], own_heads)
            self.anatomy.recurrences.append(recurring)
        elif op is ours.embedding.default:
            self.anatomy.lookups.append(args[1])
        elif op is ours.store_kv.default:
            for old, new in zip(args[2:4], result, strict=True):
                spec = self._specs[id(new)] = self._specs[id(old)]
                self._writers[spec.name] = self._layer
        elif op is ours.store.default:
            self._specs[id(result)] = self._specs[id(args[1])]
        elif op is ours.sparse_attention.default and args[8] != 1:  # 1 marks a pool, or a rare use
            heads, stride = result[1].shape[1], getattr(self._specs.get(id(args[1])), "stride", 1)
            sizes = (heads, args[1].shape[1], args[0].shape[1] // heads, args[8], stride)
            self.anatomy.sparse_attention.append(AttendingInPart(self._layer, *sizes))
        elif op is ours.projected_attention.default:
            sizes = (
                args[0].shape[1] // args[6],
                args[1].shape[1] // args[6],
                args[6],
                args[3].shape[1],
                1,
            )
            self.anatomy.sparse_attention.append(AttendingInPart(self._layer, *sizes))
        elif op is ours.attention.default:
            q, keys, values = args[0], self._specs[id(args[1])], self._specs[id(args[2])]
            heads, writer = q.shape[1] // keys.head_size, self._writers[keys.name]
            self.anatomy.attention.append(
                Attending(self._layer, heads, keys, values, writer, len(q) == _TOKENS)
            )
        return result
