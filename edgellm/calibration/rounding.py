"""Calibrated rounding of a whole model: survey it, choose widths, then round matrix by matrix."""

import os
import time
from collections.abc import Callable
from typing import BinaryIO

import torch
from torch import Tensor

from edgellm.bundle.manifest import BITS, WEIGHTS, StoredTensor
from edgellm.calibration.journal import Journal
from edgellm.calibration.survey import Survey, survey, token_weights
from edgellm.calibration.walk import Site, walk
from edgellm.errors import EdgellmError
from edgellm.models.original import Original
from edgellm.models.streaming import Streamed
from edgellm.models.weights import matrices, row_slices
from edgellm.progress import progress
from edgellm.quant.blocks import as_multiplied
from edgellm.quant.gptq import Factored, round_with_feedback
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
    original: Original, passages: list[list[int]], choose: Planner, journal: Journal
) -> Plan:
    """Write the weights file in the journal's folder."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return _calibrate(original, passages, choose, journal, device)
    except EdgellmError:
        journal.discard()  # it would fail in the same way again
        raise
    except torch.OutOfMemoryError as error:
        raise EdgellmError(
            "The GPU has too little memory to calibrate this model. Run the same command with "
            "CUDA_VISIBLE_DEVICES= to go on with the CPU."
        ) from error


def _calibrate(
    original: Original,
    passages: list[list[int]],
    choose: Planner,
    journal: Journal,
    device: str,
) -> Plan:
    model, path = original.model, journal.folder / WEIGHTS
    weights = Streamed(model, original.weights, device=device)
    if saved := journal.read("survey"):
        surveyed = Survey(**saved)
    else:
        surveyed = survey(weights, passages, journal.folder)
        journal.write("survey", vars(surveyed))
    plan = choose(surveyed.costs)

    planned, done = journal.read("done") or (None, 0)
    if planned != repr(plan) or not path.exists():
        done = 0
        journal.write("done", None)
        # Plain rounding stands for whatever is only looked up.
        write_weights(path, model, original.weights, plan)
    rounded = Streamed(
        model,
        BundleWeights(path, plan),
        lambda name, x: as_multiplied(x, plan[name].format) if plan[name].layout == "tiles" else x,
        device,
    )
    with path.open("r+b") as file:
        rounder = _Rounder(weights, plan, surveyed, file, journal, done)
        with rounder.bar:
            for name, moments in surveyed.table_moments.items():
                rounder.round_table(name, moments.to(device))
            walk(rounded, passages, rounder.visit)
        rounder.note()
    return plan


class _Rounder:
    def __init__(
        self,
        weights: Streamed,
        plan: Plan,
        surveyed: Survey,
        file: BinaryIO,
        journal: Journal,
        done: int,
    ) -> None:
        self._weights, self._plan, self._survey = weights, plan, surveyed
        self._file, self._journal, self._matrices = file, journal, matrices(weights.model)
        # Sites come in the same order in every run, so a count says which are finished.
        self._done, self._seen, self._noted = done, 0, time.monotonic()
        total = sum(m.weight.numel() for m in self._matrices.values() if not m.on_host)
        self.bar = progress("Rounding", total, " weights")

    def round_table(self, name: str, moments: Tensor) -> None:
        rows = self._plan[name].shape[0]
        if self._is_next(name, rows):
            self._round(name, 0, rows, moments)

    def visit(self, site: Site) -> None:
        if site.name in self._survey.table_moments or not self._is_next(
            site.name, site.end - site.first
        ):
            return
        weights = token_weights(self._survey.token_squares.get(site.name), _TOKEN_WEIGHT_POWER)
        self._round(site.name, site.first, site.end, site.moments(weights))

    def note(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._journal.write("done", (repr(self._plan), self._done))
        self._noted = time.monotonic()

    def _is_next(self, name: str, rows: int) -> bool:
        self._seen += 1
        if self._seen <= self._done:
            self.bar.update(rows * self._plan[name].shape[1])
        return self._seen > self._done

    def _round(self, name: str, first: int, end: int, moments: Tensor) -> None:
        stored, inputs = self._plan[name], Factored.of(moments)
        for start, stop in row_slices(self._matrices[name].weight[first:end], _VALUES_AT_ONCE):
            rows = self._weights.rows(name, first + start, first + stop)
            blocks = round_with_feedback(rows, BITS[stored.format], inputs)
            write_blocks(self._file, name, stored, first + start, blocks)
            self.bar.update(rows.numel())
        self._file.flush()
        self._done += 1
        if time.monotonic() - self._noted > _SECONDS_BETWEEN_NOTES:
            self.note()
