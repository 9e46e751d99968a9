"""Reading a model into Torch, from a checkpoint or a bundle."""

import json
from pathlib import Path

from edgellm.bundle.folder import Bundle, damaged, is_bundle, open_bundle
from edgellm.bundle.formats import FORMATS
from edgellm.bundle.manifest import CONFIG, Source
from edgellm.checkpoints.origin import locate_model, locate_recorded
from edgellm.checkpoints.source import SourceModel, read_checkpoint
from edgellm.checkpoints.text.assets import TextAssets
from edgellm.errors import EdgellmError
from edgellm.models.build import build_model
from edgellm.models.weights import tensors
from edgellm.quant.weights_file import BundleWeights


def read_model(location: str, adapter: str | None = None, quantized: bool = False) -> SourceModel:
    """`quantized` allows a bundle whose weights are quantized already."""
    folder = Path(location).expanduser()
    if not is_bundle(folder):
        return read_checkpoint(*locate_model(location, adapter))
    if adapter:
        raise EdgellmError(
            f"An adapter merges into a checkpoint, and {location} is a bundle. Name its source."
        )
    bundle = open_bundle(folder)
    if FORMATS[bundle.manifest.precision].quantized and not quantized:
        raise EdgellmError(
            f"{location} is already {bundle.manifest.precision}, so it is quantized. "
            f"Use its source, {bundle.manifest.source.location}, or give only --device."
        )
    return read_bundle(bundle)


def read_recorded(source: Source) -> SourceModel:
    """The checkpoint that a bundle was exported from."""
    return read_checkpoint(*locate_recorded(source))


def read_bundle(bundle: Bundle) -> SourceModel:
    manifest = bundle.manifest
    config = json.loads(bundle.read(CONFIG) or "{}")
    model = build_model(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors(model).items()}
    if shapes != {name: stored.shape for name, stored in manifest.tensors.items()}:
        raise damaged(bundle.folder, f"its tensors do not match its {CONFIG}")
    files = bundle.text_files()
    assets = TextAssets(files, manifest.special_tokens, manifest.generation, manifest.encoding)
    return SourceModel(
        manifest.source,
        config,
        model,
        BundleWeights(bundle.weights, manifest.tensors),
        assets,
        repr(manifest.files),
        formats={n: t.format for n, t in manifest.tensors.items()} if manifest.method else None,
    )
