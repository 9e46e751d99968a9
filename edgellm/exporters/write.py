"""Writing a model as a bundle."""

import hashlib
import shutil
from collections import Counter
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

from edgellm import system
from edgellm.bundle.folder import digest_file
from edgellm.bundle.formats import FORMATS, Formats
from edgellm.bundle.manifest import TOKENIZER, WEIGHTS, Activations, Method, Precision, Provider
from edgellm.bundle.staging import staged
from edgellm.bundle.state import KvPrecision, KvState
from edgellm.checkpoints.source import SourceModel
from edgellm.data.layouts import Document
from edgellm.exporters.budget import check_budget, plan_within_budget
from edgellm.exporters.contents import Contents
from edgellm.exporters.identity import exporter_identity
from edgellm.exporters.self_check.verdict import Check
from edgellm.exporters.targets.base import Target
from edgellm.quant.calibration.bit_widths import int8_formats
from edgellm.quant.calibration.calibrate import calibrate
from edgellm.quant.calibration.int8_costs import int8_costs
from edgellm.quant.calibration.passages import Passages, choose_passages
from edgellm.quant.calibration.resume_state import ResumeState
from edgellm.quant.weights_file import Plan, file_bytes, plan_tensors, rtn_formats, write_weights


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
    left_in_float: tuple[str, ...]  # the tensors of a quantized bundle that stay in float
    kept_in_fp16: tuple[str, ...]  # those of them that are matrices, and would drift too much
    towers_left_out: tuple[str, ...]
    self_check: Check

    def __fspath__(self) -> str:
        return self.path


def _uncalibrated_formats(source: SourceModel, precision: Precision, scratch: Path) -> Formats:
    # A KL needs predictions, on real text.
    if precision != "int8" or source.text.encoding or TOKENIZER not in source.text.files:
        return rtn_formats(source.model, precision)
    costs = int8_costs(source, choose_passages(source, None).ids, scratch)
    return int8_formats(source.model, costs)


def _write_files(
    folder: Path, source: SourceModel, target: Target, passages: Passages | None, saved: ResumeState
) -> tuple[Plan, Calibrated | None]:
    contents = Contents(source, target.recipe)
    target.check_ops(contents)
    weights = folder / target.weights_file
    calibrated = None
    if passages:
        check_budget(contents, target)
        job = (exporter_identity(), source.identity, passages.ids)
        resumed = saved.begin(hashlib.sha256(repr(job).encode()).hexdigest())
        calibrated = Calibrated(passages.origin, passages.tokens, resumed)
        plan = calibrate(source, passages.ids, partial(plan_within_budget, contents, target), saved)
        # A copy, so that the work outlives a failure from here on.
        shutil.copyfile(saved.folder / WEIGHTS, weights)
    else:
        formats = source.formats or _uncalibrated_formats(source, target.recipe.precision, folder)
        plan = plan_tensors(source.model, formats, target)
        write_weights(weights, source.model, source.weights, plan)
    with weights.open("r+b") as file:
        file.write(target.header(plan))
    for name, content in target.files(contents, plan, digest_file(weights)).items():
        (folder / name).write_bytes(content)
    return plan, calibrated


def write_bundle(
    source_model: SourceModel, output: Path, target: Target, documents: list[Document] | None
) -> Exported:
    recipe = target.recipe
    resume_state = ResumeState(output)
    calibrates = recipe.method == "gptq" and not source_model.formats
    passages = choose_passages(source_model, documents) if calibrates else None
    with staged(output) as folder:
        plan, calibrated = _write_files(folder, source_model, target, passages, resume_state)
        system.release_freed_memory()
        check = target.self_check(folder, source_model, plan).enforced()
        folder_bytes = sum(path.stat().st_size for path in folder.iterdir())
    resume_state.discard()

    method = recipe.method if recipe.quantized else None
    state = source_model.model.state_specs("float32")
    parameters: Counter[str] = Counter()
    for stored in plan.values():
        parameters[stored.format] += prod(stored.shape)
    floats = tuple(name for name, t in plan.items() if method and not FORMATS[t.format].quantized)
    return Exported(
        path=str(output),
        device=recipe.device.name,
        provider=recipe.device.provider,
        architecture=target.architecture(),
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
