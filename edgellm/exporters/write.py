"""Writing a model as a bundle."""

import hashlib
import shutil
from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path

from edgellm.bundle.folder import digest_file, open_bundle
from edgellm.bundle.manifest import (
    BITS,
    TOKENIZER,
    WEIGHTS,
    Activations,
    Format,
    KvPrecision,
    KvState,
    Method,
    Precision,
    Provider,
    StoredTensor,
)
from edgellm.bundle.staging import staged
from edgellm.bundle.trust import stamps_folder, trust
from edgellm.checkpoints.source import SourceModel
from edgellm.data.layouts import Document
from edgellm.devices import host
from edgellm.devices.architectures import architecture_of
from edgellm.exporters.budget import Budget
from edgellm.exporters.contents import Contents
from edgellm.exporters.identity import exporter_identity
from edgellm.exporters.mlir.parameters import safetensors_header
from edgellm.exporters.optimum.check import check_folder
from edgellm.exporters.recipe import Recipe
from edgellm.exporters.self_check.bundles import check_bundle
from edgellm.exporters.self_check.verdict import Check
from edgellm.quant.calibration.bit_widths import int8_formats
from edgellm.quant.calibration.calibrate import calibrate
from edgellm.quant.calibration.int8_costs import int8_costs
from edgellm.quant.calibration.passages import Passages, choose_passages
from edgellm.quant.calibration.resume_state import ResumeState
from edgellm.quant.weights_file import file_bytes, plan_tensors, rtn_formats, write_weights


@dataclass(frozen=True)
class Calibrated:
    text: str  # where it came from
    tokens: int
    resumed: bool


@dataclass(frozen=True)
class Exported:
    """What an export made. It can be used as the bundle's path."""

    path: str
    device: str
    provider: Provider
    architecture: str | None  # that an MLIR bundle is compiled for
    activations: Activations
    precision: Precision
    method: Method | None
    calibration: Calibrated | None
    kv_cache: KvPrecision | None  # None for a model without attention
    weight_bytes: int
    folder_bytes: int
    parameters: dict[str, int]  # how many are in each format
    left_in_float: tuple[str, ...]  # the tensors of an integer bundle that are not quantized
    kept_in_fp16: tuple[str, ...]  # those of them that are matrices, and would drift too much
    towers_left_out: tuple[str, ...]
    self_check: Check

    def __fspath__(self) -> str:
        return self.path


def _uncalibrated_formats(
    source_model: SourceModel, precision: Precision, scratch: Path
) -> dict[str, Format]:
    # A KL needs predictions, on real text.
    if (
        precision != "int8"
        or source_model.text.encoding
        or TOKENIZER not in source_model.text.files
    ):
        return rtn_formats(source_model.model, precision)
    costs = int8_costs(source_model, choose_passages(source_model, None).ids, scratch)
    return int8_formats(source_model.model, costs)


def _write_files(
    folder: Path,
    source_model: SourceModel,
    recipe: Recipe,
    passages: Passages | None,
    resume_state: ResumeState,
) -> tuple[dict[str, StoredTensor], Calibrated | None]:
    model, contents, calibrated = source_model.model, Contents(source_model, recipe), None
    weights = folder / contents.weights_file
    if passages:
        budget = Budget(model, recipe, contents)
        job = (exporter_identity(), source_model.identity, passages.ids)
        resumed = resume_state.begin(hashlib.sha256(repr(job).encode()).hexdigest())
        calibrated = Calibrated(passages.origin, passages.tokens, resumed)
        plan = calibrate(source_model, passages.ids, budget.plan, resume_state)
        # A copy, so that the work outlives a failure from here on.
        shutil.copyfile(resume_state.folder / WEIGHTS, weights)
    else:
        formats = source_model.formats or _uncalibrated_formats(
            source_model, recipe.precision, folder
        )
        plan = plan_tensors(model, formats, recipe.provider)
        write_weights(weights, model, source_model.weights, plan)
    if recipe.format == "mlir":
        with weights.open("r+b") as file:
            file.write(safetensors_header(plan))
    for name, content in contents.files(plan, digest_file(weights)).items():
        (folder / name).write_bytes(content)
    return plan, calibrated


def write_bundle(
    source_model: SourceModel, output: Path, recipe: Recipe, documents: list[Document] | None
) -> Exported:
    if recipe.format == "mlir":
        stamps_folder()  # a refusal comes before the long work
    resume_state = ResumeState(output)
    calibrates = recipe.method == "gptq" and not source_model.formats
    passages = choose_passages(source_model, documents) if calibrates else None
    with staged(output) as folder:
        plan, calibrated = _write_files(folder, source_model, recipe, passages, resume_state)
        host.release_freed_memory()
        if recipe.format == "optimum":
            check = check_folder(folder, source_model, plan, recipe.method).enforced()
        else:
            bundle = open_bundle(folder)
            trust(bundle)
            check = check_bundle(bundle, source_model).enforced()
        folder_bytes = sum(path.stat().st_size for path in folder.iterdir())
    resume_state.discard()

    method, state = (
        recipe.method if recipe.precision in BITS else None,
        source_model.model.state_specs("float32"),
    )
    parameters: Counter[str] = Counter()
    for stored in plan.values():
        parameters[stored.format] += prod(stored.shape)
    floats = tuple(name for name, t in plan.items() if method and t.format not in BITS)
    return Exported(
        path=str(output),
        device=recipe.device.name,
        provider=recipe.device.provider,
        architecture=architecture_of(recipe.device) if recipe.format == "mlir" else None,
        activations=recipe.activations,
        precision=recipe.precision,
        method=method,
        calibration=calibrated,
        kv_cache=recipe.kv_cache if any(isinstance(s, KvState) for s in state) else None,
        weight_bytes=file_bytes(plan),
        folder_bytes=folder_bytes,
        parameters=dict(parameters),
        left_in_float=floats,
        kept_in_fp16=tuple(name for name in floats if plan[name].format == "fp16"),
        towers_left_out=source_model.towers_left_out,
        self_check=check,
    )
