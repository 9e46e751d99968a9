"""The modules of a sentence-transformers folder that make an embedding of the hidden states."""

from typing import Any, Literal

import msgspec

from edgellm.bundle.encoding import Function, Pooling
from edgellm.bundle.records import Size
from edgellm.checkpoints.files import WEIGHT_FILES, Files
from edgellm.checkpoints.sentence.config import SentenceConfig
from edgellm.checkpoints.sentence.modules import MODULES, Module
from edgellm.checkpoints.shards import Shards
from edgellm.checkpoints.validation import lacks, notify_unknown, typed
from edgellm.errors import EdgellmError, notice
from edgellm.models.text_encoder import TextEncoder

Weights = dict[str, Any]  # of NumPy arrays
_Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older versions saved a flag for each mode, and joined the results in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Only the class is saved, so each has its default arguments.
ACTIVATIONS: dict[str, Function] = {
    "Identity": "none",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "ELU": "elu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Mish": "mish",
    "Softplus": "softplus",
    "Softmax": "softmax",
}


class _PoolingSettings(msgspec.Struct, forbid_unknown_fields=True):
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None
    pooling_mode: _Mode | list[_Mode] | None = None
    include_prompt: bool = True


class _DenseSettings(msgspec.Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def activation(file: str, class_path: str) -> Function:
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in ACTIVATIONS:
        raise lacks(file, f"the activation {class_path}")
    return ACTIVATIONS[name]


def read_pooling(
    files: Files, sentence: SentenceConfig, config: dict[str, Any], model: TextEncoder
) -> tuple[Pooling, Weights]:
    """Also gives the weights of its stages, each under the stage's index."""
    modules = [module for module in sentence.modules if _has_effect(module, config)]
    size = sentence.library.truncate_dim
    if not modules:
        return Pooling(model.pooling, size=size), {}
    if modules[0].kind != "Pooling" or model.task != "embedding":
        raise lacks(MODULES, f"the module {modules[0].kind} in that place")
    pooling = _pooling(files, modules[0])
    stages: list[Any] = []
    weights = Weights()
    width = model.hidden_size * len(pooling.modes)
    for module in modules[1:]:
        added, tensors, width = _stages(files, module, width)
        weights |= {f"{len(stages)}.{key}": tensor for key, tensor in tensors.items()}
        stages += added
    return msgspec.structs.replace(pooling, after=tuple(stages), size=size), weights


def _has_effect(module: Module, config: dict[str, Any]) -> bool:
    if module.kind != "WeightedLayerPooling":
        return module.kind != "Dropout"
    if config.get("output_hidden_states"):
        raise lacks(MODULES, f"the module {module.kind}")
    notice(
        f"The module {module.kind} is ignored, as sentence-transformers does when config.json "
        "does not set output_hidden_states."
    )
    return False


def _settings(files: Files, module: Module, needed: bool = True) -> tuple[str, dict[str, Any]]:
    file = f"{module.folder}/config.json"
    given = files.read_json(file) if module.folder else None
    if needed and not given:
        raise EdgellmError(
            f"{MODULES} lists a {module.kind} module, and {file} is missing or empty. Download or "
            "copy the checkpoint again, with its subfolders."
        )
    given = given or {}
    for name in ("module_input_name", "module_output_name"):
        if (value := given.pop(name, None)) not in (None, "sentence_embedding"):
            raise lacks(file, f"the {name} {value!r:.60}")
    return file, given


def _pooling(files: Files, module: Module) -> Pooling:
    file, given = _settings(files, module)
    flags = {flag: given.pop(flag) for flag in _FLAGS if flag in given}
    for flag, value in flags.items():
        if value not in (True, False, None):
            raise EdgellmError(f"{file} sets {flag} to {value!r:.60}. Write true or false.")
    flagged = [_FLAGS[flag] for flag, value in flags.items() if value]
    settings = typed(file, given, _PoolingSettings)
    named = settings.pooling_mode
    modes = [named] if isinstance(named, str) else named or flagged or ["mean"]
    if flags and modes != flagged:
        notice(
            f"The pooling_mode_* flags in {file} choose {', '.join(flagged) or 'nothing'}. The "
            f"pooling is {', '.join(modes)}, as in sentence-transformers."
        )
    return typed(file, {"modes": modes, "include_prompt": settings.include_prompt}, Pooling)


def _stages(files: Files, module: Module, width: int) -> tuple[list[str], Weights, int]:
    """A module's stages, their weights, and the width of its output."""
    if module.kind == "Normalize":
        _settings(files, module, needed=False)
        return ["normalize"], {}, width
    if module.kind == "LayerNorm":
        shapes = dict.fromkeys(("norm.weight", "norm.bias"), (width,))
        return ["layer_norm"], _weights(files, module, shapes), width
    if module.kind != "Dense":
        raise lacks(MODULES, f"the module {module.kind} in that place")
    file, given = _settings(files, module)
    notify_unknown(file, given.keys() - _DenseSettings.__struct_fields__, "sentence-transformers")
    dense = typed(file, given, _DenseSettings)
    stages = ["linear", activation(file, dense.activation_function)]
    outputs = dense.out_features
    expected: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, width)}
    if dense.bias:
        expected["linear.bias"] = (outputs,)
    if dense.use_residual:
        stages.append("residual")
        if outputs != width:
            expected["residual.weight"] = (outputs, width)
    return stages, _weights(files, module, expected), outputs


def _weights(files: Files, module: Module, shapes: dict[str, Any]) -> Weights:
    shards = Shards(files, tuple(f"{module.folder}/{name}" for name in WEIGHT_FILES))
    if shards.shapes != shapes:
        raise EdgellmError(
            f"The weights in {module.folder} are {shards.shapes!r:.200}, where its config and the "
            f"modules before it call for {shapes}. Fix the config, or download it again."
        )
    return {key: shards.read(key, slice(None)).numpy() for key in shapes}
