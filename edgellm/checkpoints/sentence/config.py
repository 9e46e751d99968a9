"""A sentence-transformers folder's settings, and the model that they make of its checkpoint."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from edgellm.bundle.records import Size
from edgellm.checkpoints.files import ADAPTER_CONFIG, Files
from edgellm.checkpoints.sentence.modules import MODULES, Module, read_modules
from edgellm.checkpoints.validation import lacks, typed
from edgellm.errors import EdgellmError, notice
from edgellm.models.families import family
from edgellm.models.text_encoder import TextEncoder

LIBRARY_CONFIG = "config_sentence_transformers.json"
# The first of these that is not empty counts, whatever the model's family.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
_HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# These choose how a model is fetched, stored or padded, and not what it computes.
_NO_EFFECT = """trust_remote_code revision token cache_dir local_files_only use_safetensors dtype
    torch_dtype device_map low_cpu_mem_usage attn_implementation add_pooling_layer use_fast
    padding_side padding pad_to_multiple_of unpad_inputs backend module_output_name"""

Settings = TypeVar("Settings", bound=msgspec.Struct)


class LibrarySettings(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


class _TokenizerOptions(msgspec.Struct):
    model_max_length: Size | None = None
    truncation_side: Literal["right", "left"] | None = None


class _CallOptions(msgspec.Struct):
    max_length: Size | None = None
    truncation: bool | Literal["longest_first"] = True  # the caller's `truncate` decides


class TransformerSettings(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    max_seq_length: Size | None = None
    do_lower_case: bool | None = False
    modality_config: dict[str, dict[str, Any]] | None = None
    model_kwargs: dict[str, Any] | None = None
    config_kwargs: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None
    processing_kwargs: dict[str, dict[str, Any]] | None = None


@dataclass(frozen=True)
class SentenceConfig:
    modules: list[Module]  # those after the Transformer
    library: LibrarySettings
    transformer: TransformerSettings
    max_length: int | None = None
    truncation_side: str | None = None


def sentence_files(checkpoint: Files, adapter: Files | None) -> Files:
    """The root whose modules count. An adapter that has its own was trained with them."""
    root = checkpoint.under("")
    if adapter:
        task = (adapter.read_json(ADAPTER_CONFIG) or {}).get("task_type")
        # One that trains a head used its base through transformers, without the base's modules.
        replaces_modules = task in _HEAD_TASKS and len(read_modules(root.find(MODULES))) > 1
        if replaces_modules or adapter.under("").find(MODULES):
            return adapter.under("")
    return root


def read_sentence_config(files: Files) -> SentenceConfig:
    """Without modules.json, sentence-transformers reads none of its other files."""
    if not (modules := read_modules(files.find(MODULES))):
        return SentenceConfig([], LibrarySettings(), TransformerSettings())
    library = typed(LIBRARY_CONFIG, files.read_json(LIBRARY_CONFIG) or {}, LibrarySettings)
    if library.model_type not in {"SentenceTransformer", "CrossEncoder"}:
        raise lacks(LIBRARY_CONFIG, f"the model_type {library.model_type}")
    read = files.under(modules[0].folder).read_json
    file, given = next(((n, found) for n in TRANSFORMER_CONFIGS if (found := read(n))), ("", {}))
    given |= {new: given.pop(old) for old, new in _OLD_NAMES.items() if old in given}
    transformer = _known(file, given, TransformerSettings)
    _check_outputs(file, transformer)
    _known(file, transformer.model_kwargs, msgspec.Struct)
    tokenizer = _known(file, transformer.processor_kwargs, _TokenizerOptions)
    calls = transformer.processing_kwargs or {}
    call = _known(file, calls.get("text", {}) | calls.get("common", {}), _CallOptions)
    max_length = call.max_length or tokenizer.model_max_length or transformer.max_seq_length
    return SentenceConfig(modules[1:], library, transformer, max_length, tokenizer.truncation_side)


def _known(file: str, given: dict[str, Any] | None, kind: type[Settings]) -> Settings:
    given = given or {}
    for name in sorted(given.keys() - {*kind.__struct_fields__, *_NO_EFFECT.split()}):
        if given[name] is not None:
            raise lacks(file, f"the setting {name}")
    return typed(file, given, kind)


def _check_outputs(file: str, settings: TransformerSettings) -> None:
    if settings.transformer_task not in _OUTPUTS:
        raise lacks(file, f"the transformer_task {settings.transformer_task}")
    plain = {"method": "forward", "method_output_name": _OUTPUTS[settings.transformer_task]}
    for modality, route in (settings.modality_config or {}).items():
        if (modality, route) != ("text", plain):
            raise lacks(file, f"a modality_config that takes {modality} to {route!r:.100}")


def encoder_config(files: Files, config: dict[str, Any]) -> dict[str, Any]:
    """config.json as sentence-transformers loads it. Its modules choose the head."""
    if not (modules := read_modules(files.find(MODULES))):
        return config
    if not issubclass(family(config.get("model_type")), TextEncoder):
        _check_generates(config, [module.kind for module in modules])
        return config
    settings = read_sentence_config(files).transformer
    changes = settings.config_kwargs or {}
    config = config | changes
    saved = str((config.get("architectures") or [""])[0])
    if settings.transformer_task == "sequence-classification":
        if saved.endswith("ForSequenceClassification"):
            return config
        labels = {str(i): f"LABEL_{i}" for i in range(changes.get("num_labels", 1))}
        head = {"architectures": ["ForSequenceClassification"], "num_labels": len(labels)}
        return config | head | {"id2label": labels, "label2id": None}
    if len(modules) == 1:
        return config
    if saved.endswith(("Classification", "ForQuestionAnswering")):
        notice(
            f"config.json names {saved}, and {MODULES} describes an embedder. It is read as the "
            f"embedder, as sentence-transformers does. Remove {MODULES} to keep the head."
        )
    return config | {"architectures": None}


def _check_generates(config: dict[str, Any], kinds: list[str]) -> None:
    if "Pooling" in kinds:
        raise EdgellmError(
            f"{MODULES} makes an embedder of a {config['model_type']} model, and edgellm embeds "
            "only with encoders such as BERT. Use one of those. To generate text with this model, "
            f"remove {MODULES} from a local copy."
        )
    notice(
        f"{MODULES} ({', '.join(kinds)}) is ignored, as transformers does: this "
        f"{config['model_type']} model will generate text."
    )
