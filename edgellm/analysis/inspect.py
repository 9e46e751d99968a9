"""A model's layers, sizes and costs, from its config alone."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgellm.bundle.folder import is_bundle, open_config
from edgellm.bundle.manifest import MANIFEST, Manifest
from edgellm.bundle.state import KV_DTYPES, KvPrecision, KvState, StateSpec, state_bytes
from edgellm.checkpoints.adapters.adapter import Adapter
from edgellm.checkpoints.config import read_model_config
from edgellm.checkpoints.files import read_json
from edgellm.checkpoints.origin import locate_model
from edgellm.errors import EdgellmError, whole_number
from edgellm.models.build import build_model
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.weighted import Derived
from edgellm.models.reference.model_stats import Attending, ModelStats, Recurring, model_stats
from edgellm.models.weights import matrices

_BF16_BYTES = 2
# For each value of the state. An exponential, and S4's low-rank term, are left out.
_OPERATIONS = {"causal_conv": 2, "selective_scan": 5, "modal_scan": 7}


@dataclass(frozen=True)
class Layer:
    index: int
    kind: str
    heads: int
    kv_heads: int | None = None
    head_size: int | None = None
    window: int | None = None
    kv_donor: int | None = None  # the layer whose cache it reads, if not its own
    state_size: int | None = None  # of each channel of a scan
    experts: int | None = None
    active_experts: int | None = None


@dataclass(frozen=True)
class Parameters:
    total: int
    effective: int  # less the tables that stay on disk
    active: int  # read for each decoded token


@dataclass(frozen=True)
class Operations:
    """Multiplications and additions in products, attention and scans, at the context's end."""

    decode: int
    prefill: int  # for a prompt token whose logits are not wanted


@dataclass(frozen=True)
class StateBytes:
    bf16: int  # with exactly a window in each sliding layer; recurrent state stays in fp32
    saved_by_sharing: int
    saved_by_windows: int
    stored: int  # what the runtime allocates
    stored_as: str


@dataclass(frozen=True)
class Inspection:
    model_type: str
    context: int
    max_context: int
    layers: list[Layer]
    parameters: Parameters
    operations_per_token: Operations
    state_bytes: StateBytes


def read_config(location: str) -> tuple[dict[str, Any], Manifest | None]:
    """Of a hub model, a checkpoint folder, an adapter, a config.json or a bundle."""
    path = Path(location).expanduser()
    if path.suffix == ".json" and not path.exists():
        raise EdgellmError(f"{location} does not exist.")
    path = path.parent if path.name == MANIFEST else path
    if is_bundle(path):
        manifest, text = open_config(path)
        return json.loads(text), manifest
    if path.is_file():
        return read_json(path), None
    files, adapter = locate_model(location)
    return read_model_config(files, Adapter(adapter) if adapter else None), None


def inspect(location: str, context: int | None, kv_cache: KvPrecision | None) -> Inspection:
    config, manifest = read_config(location)
    model = build_model(config)

    limit = manifest.context if manifest else model.context
    context = limit if context is None else whole_number("context", context, 1, limit)
    own_state = manifest.state if manifest and not kv_cache else None
    specs = own_state or model.state_specs(KV_DTYPES[kv_cache or "fp16"])
    stats = model_stats(model, specs)
    step_tokens = manifest.step_tokens if manifest else model.step_tokens
    return Inspection(
        model_type=config["model_type"],
        context=context,
        max_context=limit,
        layers=_layers(stats),
        parameters=_parameters(model, stats),
        operations_per_token=_operations(stats, context),
        state_bytes=_state_bytes(stats, specs, context, step_tokens),
    )


def _layers(stats: ModelStats) -> list[Layer]:
    layers = [_attention_layer(attending) for attending in stats.attention]
    for full in (full for full in stats.full_attention if full.layer is not None):
        kind = "cross attention" if stats.attention else "bidirectional"
        layers.append(Layer(full.layer or 0, kind, full.heads, full.heads, full.head_size))
    for part in stats.sparse_attention:
        kind = "compressed" if part.stride > 1 else "sparse attention"
        sizes = (part.heads, part.kv_heads, part.head_size, part.reach or None)
        layers.append(Layer(part.layer, kind, *sizes))
    layers += [_scan_layer(r) for r in stats.recurrences if r.op != "causal_conv"]
    encoder = (full for full in stats.full_attention if full.layer is None)
    return [
        Layer(i, "bidirectional", a.heads, a.heads, a.head_size) for i, a in enumerate(encoder)
    ] + [
        replace(layer, experts=routing.experts, active_experts=routing.top)
        if (routing := stats.routing.get(layer.index))
        else layer
        for layer in sorted(layers, key=lambda layer: layer.index)
    ]


def _scan_layer(recurring: Recurring) -> Layer:
    channels, size = recurring.state.sizes
    heads, kind = recurring.heads or channels, recurring.op.replace("_", " ")
    return Layer(recurring.layer, kind, heads, head_size=channels // heads, state_size=size)


def _attention_layer(attending: Attending) -> Layer:
    keys = attending.keys
    return Layer(
        index=attending.layer,
        kind="sliding attention" if keys.window else "full attention",
        heads=attending.heads,
        kv_heads=keys.heads,
        head_size=keys.head_size,
        window=keys.window,
        kv_donor=None if attending.writer == attending.layer else attending.writer,
    )


def _parameters(model: LanguageModel, stats: ModelStats) -> Parameters:
    sizes = {id(tensor): tensor.numel() for tensor in model.parameters()}
    sizes |= {id(module.weight): module.size for module in matrices(model).values()}
    # What is derived counts as its sources, each once, unless they are also the model's own.
    derived = {
        piece.key: math.prod(piece.shape)
        for path, module in model.named_modules()
        if isinstance(module, Derived)
        for piece in next(module.layouts(path, "value"))
        if piece.key not in module.borrowed
    }
    total = sum(sizes.values()) + sum(derived.values())
    on_disk = sum(m.weight.numel() for m in matrices(model).values() if m.on_host)
    multiplied = {id(product.weight) for product in stats.products}
    tables = {id(table): table for table in stats.lookups}
    unread = sum(t[1:].numel() for key, t in tables.items() if key not in multiplied)
    unread += sum(
        sizes[id(product.weight)] - product.read * product.in_decode for product in stats.products
    )
    return Parameters(total, total - on_disk, total - unread)


def _operations(stats: ModelStats, context: int) -> Operations:
    costs = [(2 * p.read, p.in_prefill) for p in stats.products if p.in_decode]
    in_full = [(4 * a.heads * a.head_size * context, a.layer) for a in stats.full_attention]
    costs += [(cost, True) for cost, layer in in_full if layer is not None]
    costs += [(_OPERATIONS[r.op] * math.prod(r.state.sizes), True) for r in stats.recurrences]
    costs += [
        (
            2 * a.heads * (a.keys.head_size + a.values.head_size) * _seen(a.keys, context),
            a.in_prefill,
        )
        for a in stats.attention
    ]
    costs += [
        (4 * a.heads * a.head_size * min(context // a.stride, a.reach or context), True)
        for a in stats.sparse_attention
    ]
    # An encoder-decoder's prompt is its source.
    source = sum(2 * p.read for p in stats.products if not p.in_decode)
    source += sum(cost for cost, layer in in_full if layer is None)
    prefill = source or sum(cost for cost, early in costs if early)
    return Operations(sum(cost for cost, _ in costs), prefill)


def _seen(spec: KvState, context: int) -> int:
    return min(context // spec.stride, spec.window or context)


def _state_bytes(
    stats: ModelStats, specs: tuple[StateSpec, ...], context: int, step_tokens: int
) -> StateBytes:
    def bf16(spec: KvState, tokens: int) -> int:
        return spec.heads * spec.head_size * tokens * _BF16_BYTES

    caches = [spec for spec in specs if isinstance(spec, KvState)]
    fixed = state_bytes((spec for spec in specs if spec not in caches), context, step_tokens)
    ideal = sum(bf16(spec, _seen(spec, context)) for spec in caches)
    sharing = (a for a in stats.attention if a.writer != a.layer)
    shared = sum(bf16(spec, _seen(spec, context)) for a in sharing for spec in (a.keys, a.values))
    return StateBytes(
        bf16=ideal + fixed,
        saved_by_sharing=shared,
        saved_by_windows=sum(bf16(spec, context) for spec in caches) - ideal,
        stored=state_bytes(specs, context, step_tokens),
        stored_as="/".join(sorted({spec.dtype for spec in specs})),
    )
