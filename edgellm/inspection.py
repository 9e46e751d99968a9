"""A model's layers, sizes and costs, from its config alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgellm.bundle.folder import is_bundle, open_config
from edgellm.bundle.manifest import (
    CONFIG,
    KV_DTYPES,
    MANIFEST,
    STEP_TOKENS,
    KvPrecision,
    KvState,
    state_bytes,
)
from edgellm.errors import EdgellmError, whole_number
from edgellm.models.anatomy import Anatomy, Attending, dissect
from edgellm.models.build import build_model
from edgellm.models.causal_lm import CausalLM
from edgellm.models.checkpoint.files import locate, read_json
from edgellm.models.weights import matrices

_BF16_BYTES = 2


@dataclass(frozen=True)
class Layer:
    index: int
    kind: str
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    kv_donor: int | None  # the layer whose cache it reads, if not its own


@dataclass(frozen=True)
class Parameters:
    total: int
    effective: int  # less the tables that stay on disk
    active: int  # read for each decoded token


@dataclass(frozen=True)
class Operations:
    """Multiplications and additions in products and attention, for a token at the context's end."""

    decode: int
    prefill: int  # for a prompt token whose logits are not wanted


@dataclass(frozen=True)
class StateBytes:
    bf16: int  # with exactly a window in each sliding layer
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


def inspect(location: str, context: int | None, kv_cache: KvPrecision | None) -> Inspection:
    path = Path(location).expanduser()
    if path.suffix == ".json" and not path.exists():
        raise EdgellmError(f"{location} does not exist.")
    path, manifest = path.parent if path.name == MANIFEST else path, None
    if is_bundle(path):
        manifest, text = open_config(path)
        config: dict[str, Any] = json.loads(text)
    else:
        config = read_json(path) if path.is_file() else locate(location).read_json(CONFIG) or {}
    model = build_model(config)

    limit = manifest.context if manifest else model.context
    context = limit if context is None else whole_number("context", context, 1, limit)
    own_state = manifest.state if manifest and not kv_cache else None
    specs = own_state or model.state_specs(KV_DTYPES[kv_cache or "fp16"])
    anatomy = dissect(model, specs)
    step_tokens = manifest.step_tokens if manifest else STEP_TOKENS
    return Inspection(
        model_type=config["model_type"],
        context=context,
        max_context=limit,
        layers=[_layer(attending) for attending in anatomy.attention],
        parameters=_parameters(model, anatomy),
        operations_per_token=_operations(anatomy, context),
        state_bytes=_state_bytes(anatomy, specs, context, step_tokens),
    )


def _layer(attending: Attending) -> Layer:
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


def _parameters(model: CausalLM, anatomy: Anatomy) -> Parameters:
    total = sum(parameter.numel() for parameter in model.parameters())
    on_disk = sum(m.weight.numel() for m in matrices(model).values() if m.on_host)
    multiplied = {id(product.weight) for product in anatomy.products}
    unread = sum(t[1:].numel() for t in anatomy.lookups if id(t) not in multiplied)
    return Parameters(total, total - on_disk, total - unread)


def _operations(anatomy: Anatomy, context: int) -> Operations:
    costs = [(2 * product.weight.numel(), product.in_prefill) for product in anatomy.products]
    costs += [
        (
            2 * a.heads * (a.keys.head_size + a.values.head_size) * _seen(a.keys, context),
            a.in_prefill,
        )
        for a in anatomy.attention
    ]
    return Operations(sum(cost for cost, _ in costs), sum(cost for cost, early in costs if early))


def _seen(spec: KvState, context: int) -> int:
    return min(context, spec.window or context)


def _state_bytes(
    anatomy: Anatomy, specs: tuple[KvState, ...], context: int, step_tokens: int
) -> StateBytes:
    def bf16(spec: KvState, tokens: int) -> int:
        return spec.heads * spec.head_size * tokens * _BF16_BYTES

    ideal = sum(bf16(spec, _seen(spec, context)) for spec in specs)
    unshared = sum(
        bf16(s, _seen(s, context)) for a in anatomy.attention for s in (a.keys, a.values)
    )
    return StateBytes(
        bf16=ideal,
        saved_by_sharing=unshared - ideal,
        saved_by_windows=sum(bf16(spec, context) for spec in specs) - ideal,
        stored=state_bytes(specs, context, step_tokens),
        stored_as="/".join(sorted({spec.dtype for spec in specs})),
    )
