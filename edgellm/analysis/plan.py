"""Whether a model fits a device, from its config alone."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import get_args

from edgellm.analysis.inspect import read_config
from edgellm.bundle.manifest import Manifest, Precision
from edgellm.bundle.state import KV_DTYPES, KvPrecision, state_bytes
from edgellm.devices import host, nvidia
from edgellm.devices.detection import available_memory
from edgellm.devices.profiles import Profile
from edgellm.errors import EdgellmError, whole_number
from edgellm.exporters.recipe import DEFAULT_DEVICE, Recipe, checked_recipe
from edgellm.exporters.residency import residency
from edgellm.exporters.targets.abilities import abilities_of, format_of
from edgellm.exporters.targets.registry import target_for
from edgellm.models.build import build_model
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.seq2seq import Seq2Seq
from edgellm.models.reference.model_stats import model_stats
from edgellm.quant.weights_file import plan_tensors, rtn_formats
from edgellm.runtime.cache.state import capacity_for

_DEFAULT_CONTEXT = 4096
# Measured on the CPU: Python with ONNX Runtime, a tokenizer, and a step's activations.
_PROCESS_BYTES = 86e6
_BYTES_PER_VOCAB_ENTRY = 450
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
    memory = _memory(device)
    bandwidth = _bandwidth(device)
    folder_format = format_of(manifest)
    if manifest and not kv_cache:
        providers = (manifest.provider, device.provider)
        if all(abilities_of(folder_format, provider).any_kv_type for provider in providers):
            kv_cache = next(name for name, dtype in KV_DTYPES.items() if dtype == manifest.kv_dtype)

    options = []
    for precision in [manifest.precision] if manifest else get_args(Precision):
        recipe = checked_recipe(precision, None, kv_cache, None, None, device, folder_format)
        needs = _MemoryModel(model, recipe, manifest)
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
    at_hand = device.name == DEFAULT_DEVICE
    return host.read_bandwidth(host.default_threads(), 1 << 27) if at_hand else None


class _MemoryModel:
    def __init__(self, model: LanguageModel, recipe: Recipe, manifest: Manifest | None) -> None:
        self._model = model
        self._target = target_for(recipe)
        self._specs = model.state_specs(KV_DTYPES[recipe.kv_cache])
        self._stats = model_stats(model, self._specs)
        formats = rtn_formats(model, recipe.precision)
        formats |= {name: t.format for name, t in manifest.tensors.items()} if manifest else {}
        self._weights = residency(model, self._stats, plan_tensors(model, formats, self._target))

    def total(self, context: int) -> int:
        return sum(self.parts(context))

    def read_per_token(self, context: int) -> int:
        return self._weights.per_token + state_bytes(self._specs, context, 1)

    def parts(self, context: int) -> tuple[int, int, int, int]:
        """Weights, state, scratch and the runtime itself."""
        model = self._model
        target = self._target
        device = target.recipe.device
        # Full attention takes a whole text at once.
        tokens = context if "full_attention" in self._stats.ops else min(context, model.step_tokens)
        scratch = tokens * self._stats.scratch_per_token
        scratch += 4 * target.dequantized_values(self._stats)
        if isinstance(model, Seq2Seq):
            scratch += 4 * context * sum(model.source_widths().values())
        capacity = context
        if not target.pages_state:
            capacity = capacity_for(context, model.context)
            scratch += self._scores(tokens, capacity)
        runtime = int(_PROCESS_BYTES + _BYTES_PER_VOCAB_ENTRY * model.vocab_size)
        if device.has_gpu:
            runtime = int(_GPU_BYTES) + (runtime if device.shared_memory else 0)
        state = state_bytes(self._specs, capacity, model.step_tokens)
        return target.weight_memory(self._weights), state, scratch, runtime

    def _scores(self, tokens: int, capacity: int) -> int:
        """A mask and two sets of scores, for the layers that flash attention cannot take."""
        sizes = (
            3 * 4 * a.heads * tokens * a.keys.entries(capacity, self._model.step_tokens)
            for a in self._stats.attention
            if a.in_prefill and not self._target.has_flash_attention(a)
        )
        in_full = (3 * 4 * c.args.heads * tokens**2 for c in self._stats.calls_to("full_attention"))
        return max([*sizes, *in_full], default=0)
