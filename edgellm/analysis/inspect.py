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
from edgellm.models.reference.model_stats import CachedAttention, ModelStats, model_stats
from edgellm.models.reference.trace import OpCall
from edgellm.models.weights import matrices
from edgellm.ops.cache_entries import head_size

_BF16_BYTES = 2


@dataclass(frozen=True)
class Layer:
    index: int
    kind: str
    heads: int
    kv_heads: int | None = None
    head_size: int | None = None
    window: int | None = None
    kv_donor: int | None = None  # the layer whose cache it reads, if it has none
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
    """Multiplications and additions in matmuls, attention and scans, at the context's end."""

    decode: int
    prefill: int  # for a prompt token that gets no logits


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
    stored_state = manifest.state if manifest and not kv_cache else None
    specs = stored_state or model.state_specs(KV_DTYPES[kv_cache or "fp16"])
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
    """An encoder-decoder's encoder comes first, and is numbered apart."""
    rows = [(call, row) for call in stats.calls if (row := _layer(call, stats))]
    encoder = [row for call, row in rows if not call.in_decode]
    layers = [*map(_attention_layer, stats.attention), *(r for call, r in rows if call.in_decode)]
    experts = {
        call.layer: {"experts": call.args.count, "active_experts": call.args.expert_ids.shape[1]}
        for call in stats.calls_to("experts")
    }
    layers.sort(key=lambda row: row.index)
    return [replace(row, index=index) for index, row in enumerate(encoder)] + [
        replace(row, **experts.get(row.index, {})) for row in layers
    ]


def _layer(call: OpCall, stats: ModelStats) -> Layer | None:
    """The row for an op that mixes tokens, other than attention over a whole KV cache."""
    args, op = call.args, call.schema.name
    if op == "full_attention":
        kind = "cross attention" if stats.attention and call.in_decode else "bidirectional"
        return Layer(call.layer, kind, args.heads, args.heads, args.q.shape[1] // args.heads)
    if op == "projected_attention":
        heads, kv_heads = (x.shape[1] // args.head_size for x in (args.q, args.k))
        window = args.key_projection.shape[1]
        return Layer(call.layer, "sparse attention", heads, kv_heads, args.head_size, window)
    if op == "sparse_attention" and args.reach != 1:  # 1 marks pooling, or a rare use
        kind = "compressed" if call.stride > 1 else "sparse attention"
        size = head_size(args.keys)
        heads = args.q.shape[1] // size
        return Layer(call.layer, kind, heads, args.keys.shape[1], size, args.reach or None)
    if op.endswith("_scan"):
        _, channels, size = args.state.shape
        heads = len(args.a) if op == "selective_scan" else channels
        kind = op.replace("_", " ")
        return Layer(call.layer, kind, heads, head_size=channels // heads, state_size=size)
    return None


def _attention_layer(attention: CachedAttention) -> Layer:
    keys = attention.keys
    kind = "sliding attention" if keys.window else "full attention"
    donor = None if attention.writer == attention.layer else attention.writer
    sizes = (attention.heads, keys.heads, keys.head_size, keys.window)
    return Layer(attention.layer, kind, *sizes, kv_donor=donor)


def _parameters(model: LanguageModel, stats: ModelStats) -> Parameters:
    # A derived tensor counts as its sources, each once, unless the model also holds them.
    derived = {
        piece.key: math.prod(piece.shape)
        for path, module in model.named_modules()
        if isinstance(module, Derived)
        for piece in next(module.layouts(path, "value"))
        if piece.key not in module.borrowed
    }
    total = sum(stats.sizes[name] for name, _ in model.named_parameters()) + sum(derived.values())
    on_disk = sum(m.weight.numel() for m in matrices(model).values() if m.on_host)
    only_looked_up = stats.lookups - {matmul.weight for matmul in stats.matmuls}
    unread = sum(model.get_parameter(name)[1:].numel() for name in only_looked_up)
    unread += sum(stats.sizes[m.weight] - m.read * m.in_decode for m in stats.matmuls)
    return Parameters(total, total - on_disk, total - unread)


def _operations(stats: ModelStats, context: int) -> Operations:
    decode = [call for call in stats.calls if call.in_decode]
    # An encoder-decoder's prompt is its source.
    source = [call for call in stats.calls if not call.in_decode]
    prefill = source or [call for call in decode if call.in_prefill]
    return Operations(*(sum(call.flops(context) for call in calls) for calls in (decode, prefill)))


def _state_bytes(
    stats: ModelStats, specs: tuple[StateSpec, ...], context: int, step_tokens: int
) -> StateBytes:
    def bf16(spec: KvState, entries: int | None = None) -> int:
        entries = entries or min(context // spec.stride, spec.window or context)
        return spec.heads * spec.head_size * entries * _BF16_BYTES

    caches = [spec for spec in specs if isinstance(spec, KvState)]
    fixed = state_bytes((spec for spec in specs if spec not in caches), context, step_tokens)
    ideal = sum(map(bf16, caches))
    sharing = (a for a in stats.attention if a.writer != a.layer)
    return StateBytes(
        bf16=ideal + fixed,
        saved_by_sharing=sum(bf16(a.keys) + bf16(a.values) for a in sharing),
        saved_by_windows=sum(bf16(spec, context) for spec in caches) - ideal,
        stored=state_bytes(specs, context, step_tokens),
        stored_as="/".join(sorted({spec.dtype for spec in specs})),
    )
