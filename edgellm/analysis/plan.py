"""Whether a model fits a device, from its config alone."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import get_args

from edgellm.analysis.inspect import read_config
from edgellm.bundle.manifest import (
    BITS,
    KV_DTYPES,
    KvPrecision,
    Manifest,
    Precision,
    state_bytes,
)
from edgellm.devices import host, nvidia
from edgellm.devices.detection import available_memory
from edgellm.devices.profiles import Profile
from edgellm.errors import EdgellmError, whole_number
from edgellm.exporters.recipe import FolderFormat, Recipe, checked_recipe
from edgellm.exporters.residency import residency
from edgellm.models.build import build_model
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.seq2seq import Seq2Seq
from edgellm.models.reference.model_stats import ModelStats, model_stats
from edgellm.quant.weights_file import plan_tensors, rtn_formats
from edgellm.runtime.cache.state import capacity_for

_DEFAULT_CONTEXT = 4096
# Measured on the CPU: Python with ONNX Runtime, a tokenizer, and a step's activations.
_PROCESS_BYTES, _BYTES_PER_WORD = 86e6, 450
# An allowance for a GPU's context and libraries. Only an H100 was measured, and it takes more.
_GPU_BYTES = 500e6


@dataclass(frozen=True)
class Option:
    """One precision. Sizes are bytes at the planned context."""

    precision: Precision
    weights: int
    state: int
    scratch: int
    runtime: int
    total: int
    fits: bool
    longest_context: int  # 0 if not even one token fits
    decode_ceiling: float | None  # an estimate in tokens/s, from bandwidth alone


@dataclass(frozen=True)
class Plan:
    model_type: str
    device: str
    provider: str
    shared_memory: bool
    memory: int
    bandwidth: float | None  # bytes a second
    context: int
    options: list[Option]  # the closest to the original first
    best: Precision | None  # the first that fits


def plan(location: str, device: Profile, context: int | None, kv_cache: KvPrecision | None) -> Plan:
    config, manifest = read_config(location)
    model = build_model(config)
    limit = manifest.context if manifest else model.context
    context = min(limit, _DEFAULT_CONTEXT) if context is None else context
    whole_number("context", context, 1, limit)
    memory, bandwidth = _memory(device), _bandwidth(device)
    kind: FolderFormat = "mlir" if manifest and manifest.compiled else "onnx"
    if (
        manifest
        and (kind == "mlir" or device.provider == manifest.provider == "cpu")
        and not kv_cache
    ):
        kv_cache = next(name for name, dtype in KV_DTYPES.items() if dtype == manifest.kv_dtype)

    options = []
    for precision in [manifest.precision] if manifest else get_args(Precision):
        recipe = checked_recipe(precision, None, kv_cache, None, None, device, kind)
        needs = _Needs(model, recipe, manifest)
        parts = needs.parts(context)
        longest = bisect_right(range(1, limit + 1), memory, key=needs.total)
        ceiling = bandwidth and bandwidth / needs.read_per_token(context)
        options.append(Option(precision, *parts, sum(parts), context <= longest, longest, ceiling))
    return Plan(
        model_type=config["model_type"],
        device=device.name,
        provider=device.provider,
        shared_memory=device.shared_memory,
        memory=memory,
        bandwidth=bandwidth,
        context=context,
        options=options,
        best=next((option.precision for option in options if option.fits), None),
    )


def _memory(device: Profile) -> int:
    """A profile without a figure stands for the machine at hand."""
    if device.memory_gb:
        return int(device.memory_gb * 1e9)
    try:
        return available_memory(device.provider)
    except nvidia.NoGpu as error:
        raise EdgellmError(
            f"The profile {device.name} gives no memory_gb, and {error}. Name a board, a GPU or "
            "a profile file."
        ) from error


def _bandwidth(device: Profile) -> float | None:
    if device.bandwidth_gb_s:
        return device.bandwidth_gb_s * 1e9
    at_hand = device.name == "cpu"
    return host.read_bandwidth(host.default_threads(), 1 << 27) if at_hand else None


class _Needs:
    def __init__(self, model: LanguageModel, recipe: Recipe, manifest: Manifest | None) -> None:
        self._model, self._recipe = model, recipe
        self._specs = model.state_specs(KV_DTYPES[recipe.kv_cache])
        self._stats: ModelStats = model_stats(model, self._specs)
        formats = rtn_formats(model, recipe.precision)
        formats |= {name: t.format for name, t in manifest.tensors.items()} if manifest else {}
        self._weights = residency(model, self._stats, plan_tensors(model, formats, recipe.provider))

    def total(self, context: int) -> int:
        return sum(self.parts(context))

    def read_per_token(self, context: int) -> int:
        return self._weights.per_token + state_bytes(self._specs, context, 1)

    def parts(self, context: int) -> tuple[int, int, int, int]:
        """Weights, state, scratch and the runtime itself."""
        model, recipe, tokens = self._model, self._recipe, min(context, self._model.step_tokens)
        if self._stats.full_attention:  # it takes a whole text at once
            tokens = context
        scratch = tokens * self._stats.scratch_per_token
        if isinstance(model, Seq2Seq):
            scratch += 4 * context * sum(model.source_widths().values())
        process = int(_PROCESS_BYTES + _BYTES_PER_WORD * model.vocab_size)
        weights = self._weights.resident
        if recipe.provider == "cpu":
            return (
                weights,
                state_bytes(self._specs, context, self._model.step_tokens),
                scratch,
                process,
            )

        capacity = capacity_for(context, model.context)
        if recipe.provider == "iree":
            if recipe.precision != "fp32":  # prefill unpacks a whole matrix, even the head
                scratch += 4 * max(p.read for p in self._stats.products)
        elif recipe.activations == "fp32":  # what is stored in float16 is widened
            weights += weights if recipe.precision == "fp16" else self._weights.scales
        if recipe.provider == "cuda" and recipe.precision in BITS:
            # Prefill unpacks a whole matrix.
            scratch += 4 * max(p.read for p in self._stats.products if p.in_prefill)
        scratch += self._scores(tokens, capacity)
        runtime = process if recipe.device.shared_memory else 0
        runtime = process if recipe.device.provider == "cpu" else runtime + int(_GPU_BYTES)
        return (
            weights,
            state_bytes(self._specs, capacity, self._model.step_tokens),
            scratch,
            runtime,
        )

    def _scores(self, tokens: int, capacity: int) -> int:
        """A mask and two sets of scores, for the layers that flash attention cannot take."""
        flash = (self._recipe.provider, self._recipe.activations) == ("cuda", "fp16")
        sizes = (
            3 * 4 * a.heads * tokens * a.keys.cells(capacity, self._model.step_tokens)
            for a in self._stats.attention
            if a.in_prefill and (not flash or a.biased or a.keys.window or a.keys.head_size > 256)
        )
        in_full = (3 * 4 * a.heads * tokens**2 for a in self._stats.full_attention)
        return max([*sizes, *in_full], default=0)
