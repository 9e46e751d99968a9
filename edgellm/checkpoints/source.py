"""A model before export: its definition, its weights on disk, and where it came from."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from edgellm.bundle.formats import Formats
from edgellm.bundle.manifest import Source
from edgellm.checkpoints.adapters.adapter import Adapter
from edgellm.checkpoints.adapters.merging import merged
from edgellm.checkpoints.block_scaled import BlockScaled
from edgellm.checkpoints.config import read_model_config
from edgellm.checkpoints.files import Files
from edgellm.checkpoints.mapping import CheckpointWeights, check_shared_table, has_distinct_head
from edgellm.checkpoints.shards import Shards, Tensors, weight_names
from edgellm.checkpoints.text.assets import TextAssets, read_text_assets
from edgellm.checkpoints.unexpected_keys import check_unexpected_keys
from edgellm.models.build import build_model
from edgellm.models.language_model import LanguageModel
from edgellm.models.weights import Weights


@dataclass(frozen=True)
class SourceModel:
    source: Source
    config: dict[str, Any]
    model: LanguageModel
    weights: Weights
    text: TextAssets
    identity: str  # changes when the weights or the config do
    towers_left_out: tuple[str, ...] = ()
    formats: Formats | None = None  # of its tensors, if they are already quantized


def read_checkpoint(files: Files, adapter_files: Files | None = None) -> SourceModel:
    # All that can be refused is read before the weights, which may be a long download.
    adapter = Adapter(adapter_files) if adapter_files else None
    config = read_model_config(files, adapter)
    model = build_model(config)
    text = read_text_assets(files, config, model, adapter_files)
    stored = Shards(files, weight_names(config), integers=model.integer_keys)
    quantization = config.get("quantization_config")
    shards: Tensors = BlockScaled(stored, quantization) if quantization else stored
    check_shared_table(model, shards)
    shards = merged(shards, adapter, model) if adapter else shards
    if has_distinct_head(model, shards):
        config = model.untied(config)
        model = build_model(config)
    weights = CheckpointWeights(model, shards)
    check_unexpected_keys(weights.unexpected_keys, model, config)
    # It names a file of the checkpoint, which a bundle does not have.
    config = {key: value for key, value in config.items() if key != "transformers_weights"}
    towers = tuple(name for name, _ in model.towers if name in weights.towers_left_out)
    source = replace(files.source, adapter=adapter_files and adapter_files.source)
    return SourceModel(source, config, model, weights, text, repr(source), towers)
