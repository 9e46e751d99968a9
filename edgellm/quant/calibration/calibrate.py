"""Calibrated rounding of a whole model: survey it, choose widths, then round matrix by matrix."""

import os
import time
from collections.abc import Callable
from typing import BinaryIO

import torch
from torch import Tensor

from edgellm.bundle.manifest import BITS, WEIGHTS, StoredTensor
from edgellm.checkpoints.source import SourceModel
from edgellm.errors import EdgellmError
from edgellm.models.reference.streaming import Streamed
from edgellm.models.weights import matrices, row_slices
from edgellm.progress import progress
from edgellm.quant.blocks import as_multiplied
from edgellm.quant.calibration.layerwise import Site, run_layerwise
from edgellm.quant.calibration.resume_state import ResumeState
from edgellm.quant.calibration.sensitivity import Sensitivity, measure_sensitivity, token_weights
from edgellm.quant.gptq import Factored, gptq_quantize
from edgellm.quant.weights_file import (
    BundleWeights,
    write_blocks,
    write_weights,
)

Plan = dict[str, StoredTensor]
Planner = Callable[[dict[str, float]], Plan]  # from each matrix's cost in 4 bits

_VALUES_AT_ONCE = 8 << 20
_SECONDS_BETWEEN_NOTES = 5.0
# One draw of gradients is a noisy guide to which tokens matter, so it is followed only halfway.
_TOKEN_WEIGHT_POWER = 0.5


def calibrate(
    source_model: SourceModel, passages: list[list[int]], choose: Planner, resume_state: ResumeState
) -> Plan:
    """Write the weights file in the journal's folder."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return _calibrate(source_model, passages, choose, resume_state, device)
    except EdgellmError:
        resume_state.discard()  # it would fail in the same way again
        raise
    except torch.OutOfMemoryError as error:
        raise EdgellmError(
            "The GPU has too little memory to calibrate this model. Run the same command with "
            "CUDA_VISIBLE_DEVICES= to go on with the CPU."
        ) from error


def _calibrate(
    source_model: SourceModel,
    passages: list[list[int]],
    choose: Planner,
    resume_state: ResumeState,
    device: str,
) -> Plan:
    model, path = source_model.model, resume_state.folder / WEIGHTS
    weights = Streamed(model, source_model.weights, device=device)
    if saved := resume_state.read("sensitivity"):
        sensitivity = Sensitivity(**saved)
    else:
        sensitivity = measure_sensitivity(weights, passages, resume_state.folder)
        resume_state.write("sensitivity", vars(sensitivity))
    plan = choose(sensitivity.costs)

    planned, done = resume_state.read("done") or (None, 0)
    if planned != repr(plan) or not path.exists():
        done = 0
        resume_state.write("done", None)
        # Plain rounding stands for whatever is only looked up.
        write_weights(path, model, source_model.weights, plan)
    rounded = Streamed(
        model,
        BundleWeights(path, plan),
        lambda name, x: as_multiplied(x, plan[name].format) if plan[name].layout == "tiles" else x,
        device,
    )
    with path.open("r+b") as file:
        rounder = _Rounder(weights, plan, sensitivity, file, resume_state, done)
        with rounder.bar:
            for name, hessian in sensitivity.table_hessians.items():
                rounder.round_table(name, hessian.to(device))
            run_layerwise(rounded, passages, rounder.visit)
        rounder.note()
    return plan


class _Rounder:
    def __init__(
        self,
        weights: Streamed,
        plan: Plan,
        sensitivity: Sensitivity,
        file: BinaryIO,
        resume_state: ResumeState,
        done: int,
    ) -> None:
        self._weights, self._plan, self._sensitivity = weights, plan, sensitivity
        self._file, self._resume_state, self._matrices = file, resume_state, matrices(weights.model)
        # Sites come in the same order in every run, so a count says which are finished.
        self._done, self._seen, self._noted = done, 0, time.monotonic()
        total = sum(m.weight.numel() for m in self._matrices.values() if not m.on_host)
        self.bar = progress("Rounding", total, " weights")

    def round_table(self, name: str, hessian: Tensor) -> None:
        rows = self._plan[name].shape[0]
        if self._is_next(name, rows):
            self._round(name, 0, rows, hessian)

    def visit(self, site: Site) -> None:
        if site.name in self._sensitivity.table_hessians or not self._is_next(
            site.name, site.end - site.first
        ):
            return
        weights = token_weights(self._sensitivity.token_squares.get(site.name), _TOKEN_WEIGHT_POWER)
        self._round(site.name, site.first, site.end, site.hessian(weights))

    def note(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._resume_state.write("done", (repr(self._plan), self._done))
        self._noted = time.monotonic()

    def _is_next(self, name: str, rows: int) -> bool:
        self._seen += 1
        if self._seen <= self._done:
            self.bar.update(rows * self._plan[name].shape[1])
        return self._seen > self._done

    def _round(self, name: str, first: int, end: int, hessian: Tensor) -> None:
        stored, inputs = self._plan[name], Factored.of(hessian)
        for start, stop in row_slices(self._matrices[name].weight[first:end], _VALUES_AT_ONCE):
            rows = self._weights.rows(name, first + start, first + stop)
            blocks = gptq_quantize(rows, BITS[stored.format], inputs)
            write_blocks(self._file, name, stored, first + start, blocks)
            self.bar.update(rows.numel())
        self._file.flush()
        self._done += 1
        if time.monotonic() - self._noted > _SECONDS_BETWEEN_NOTES:
            self.note()
