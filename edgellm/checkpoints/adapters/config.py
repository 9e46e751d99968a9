"""adapter_config.json: what edgellm reads from it, and what it refuses."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from edgellm.checkpoints.files import ADAPTER_CONFIG, Files
from edgellm.checkpoints.validation import lacking, notify_unknown, typed
from edgellm.errors import EdgellmError

_KINDS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "TRAINABLE_TOKENS")
# PEFT repeats these on loading, and takes the initial adapter out of the base weights.
_SUBTRACTING_INITS = ("pissa", "olora")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_UNSUPPORTED = """layer_replication use_qalora use_bdlora megatron_config arrow_config kasa_config
    monteclora_config"""
# These only steer training, or say what the adapter's tensors show anyway.
_HARMLESS = """base_model_name_or_path revision inference_mode target_modules exclude_modules
    layers_to_transform layers_pattern lora_dropout fan_in_fan_out bias use_dora lora_bias
    megatron_core qalora_group_size runtime_config eva_config loftq_config corda_config
    astra_config lora_ga_config velora_config ensure_weight_tying modules_to_tie
    target_modules_to_tie feedforward_modules init_ia3_weights init_weights rank_dropout
    rank_dropout_scale module_dropout use_effective_conv2d decompose_both decompose_factor
    target_r tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step"""
_NEWEST_KNOWN_PEFT = (0, 22)
_MERGE_IT = "Merge the adapter with PEFT's merge_and_unload, and export the result."

_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Tokens = list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]]
Value = TypeVar("Value")


class AdapterConfig(msgspec.Struct):
    peft_type: str = "LORA"
    peft_version: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    r: _Rank = 8
    init_r: _Rank = 12  # AdaLoRA's rank before pruning
    lora_alpha: _Alpha = 8
    alpha: _Alpha = 8  # LoHa's and LoKr's
    rank_pattern: dict[str, _Rank | list[bool]] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: _Tokens | dict[str, _Tokens] | None = None
    token_indices: _Tokens | None = None  # of an adapter that trains nothing else

    @property
    def base_init(self) -> str | None:
        """The initialization, if it changed the base weights."""
        init = str(self.init_lora_weights).lower()
        return init if init in _SUBTRACTING_INITS else None

    def alpha_of(self, module: str) -> float:
        default = self.alpha if self.peft_type in {"LOHA", "LOKR"} else self.lora_alpha
        return _matching(self.alpha_pattern, module, default)

    def rank_of(self, module: str) -> int:
        ranks = {k: rank for k, rank in (self.rank_pattern or {}).items() if isinstance(rank, int)}
        return _matching(ranks, module, self.r)

    def tokens_of(self, module: str) -> list[int]:
        """The ids whose rows were trained. A tied head that is not listed follows its table."""
        tokens = self.trainable_token_indices or self.token_indices or []
        if isinstance(tokens, list):
            return tokens
        listed = (ids for name, ids in tokens.items() if module.endswith(name))
        return next(listed, next(iter(tokens.values())))

    def saves_a_copy_of(self, name: str) -> bool:
        return any(f".{module}." in f".{name}" for module in self.modules_to_save or ())


def _matching(patterns: dict[str, Value] | None, module: str, default: Value) -> Value:
    try:
        values = (v for k, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({k})", module))
        return next(values, default)
    except re.error as error:
        raise EdgellmError(f"{ADAPTER_CONFIG} has a bad pattern: {error}. Fix it.") from error


def unsupported_option(name: str, value: object, way_out: str = _MERGE_IT) -> EdgellmError:
    return lacking(ADAPTER_CONFIG, f"{name} to {value!r:.60}", way_out)


def read_adapter_config(files: Files) -> AdapterConfig:
    given = files.read_json(ADAPTER_CONFIG) or {}
    unmergeable = "It changes the model's input, so it cannot be merged. Train a plain LoRA."
    if (kind := given.get("peft_type", "LORA")) not in _KINDS:
        way_out = unmergeable if "num_virtual_tokens" in given else _MERGE_IT
        raise unsupported_option("peft_type", kind, f"It reads {', '.join(_KINDS)}. {way_out}")
    if tokens := given.get("alora_invocation_tokens"):
        way_out = "It acts only after those tokens, so it cannot be merged. Train a plain LoRA."
        raise unsupported_option("alora_invocation_tokens", tokens, way_out)
    config = typed(ADAPTER_CONFIG, given, AdapterConfig)
    if not config.base_init and config.init_lora_weights not in _PLAIN_INITS:
        # It changed the base by random draws or by data, and the adapter does not hold that.
        raise unsupported_option("init_lora_weights", config.init_lora_weights)

    known = {*_HARMLESS.split(), *AdapterConfig.__struct_fields__}
    others = [name for name, value in given.items() if value and name not in known]
    # PEFT ignores what it does not know, but a later PEFT may know more than we do.
    version = tuple(map(int, re.findall(r"\d{1,9}", config.peft_version or "")[:2]))
    for name in others:
        if name in _UNSUPPORTED.split() or version > _NEWEST_KNOWN_PEFT:
            raise unsupported_option(name, given[name])
    notify_unknown(ADAPTER_CONFIG, others, "PEFT")
    return config
