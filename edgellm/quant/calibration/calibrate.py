"""GPTQ for a whole model: measure sensitivity, choose bit widths, then quantize each matrix."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import torch
from torch import Tensor

from edgellm.bundle.formats import FORMATS
from edgellm.bundle.manifest import WEIGHTS
from edgellm.checkpoints.source import SourceModel
from edgellm.errors import EdgellmError
from edgellm.models.reference.streaming import MatrixRows, WeightProvider
from edgellm.progress import progress
from edgellm.quant.activations import matmul_input
from edgellm.quant.calibration.layerwise import MatmulInputs, run_layerwise
from edgellm.quant.calibration.resume_state import ResumeState
from edgellm.quant.calibration.sensitivity import Sensitivity, measure_sensitivity, token_weights
from edgellm.quant.gptq import Factored, gptq_quantize
from edgellm.quant.weights_file import BundleWeights, Plan, write_blocks, write_weights

Planner = Callable[[dict[str, float]], Plan]  # from each matrix's cost in 4 bits

_VALUES_AT_ONCE = 8 << 20
_SECONDS_BETWEEN_SAVES = 5.0
# One draw of gradients is a noisy guide to which tokens matter, so it is followed only halfway.
_TOKEN_WEIGHT_POWER = 0.5


def calibrate(
    source_model: SourceModel, passages: list[list[int]], choose: Planner, resume_state: ResumeState
) -> Plan:
    """Write the weights file in the folder of `resume_state`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        source = WeightProvider(source_model.model, source_model.weights, device=device)
        return _calibrate(source, passages, choose, resume_state)
    except EdgellmError:
        resume_state.discard()  # it would fail in the same way again
        raise
    except torch.OutOfMemoryError as error:
        raise EdgellmError(
            "The GPU has too little memory to calibrate this model. Run the same command with "
            "CUDA_VISIBLE_DEVICES= to go on with the CPU."
        ) from error


def _calibrate(
    source: WeightProvider, passages: list[list[int]], choose: Planner, resume_state: ResumeState
) -> Plan:
    model = source.model
    path = resume_state.folder / WEIGHTS
    if saved := resume_state.read("sensitivity"):
        sensitivity = Sensitivity(**saved)
    else:
        sensitivity = measure_sensitivity(source, passages, resume_state.folder)
        resume_state.write("sensitivity", vars(sensitivity))
    plan = choose(sensitivity.costs)

    planned, done = resume_state.read("done") or (None, 0)
    if planned != repr(plan) or not path.exists():
        done = 0
        resume_state.write("done", None)
        # Tables that are only looked up keep these round-to-nearest values.
        write_weights(path, model, source.weights, plan)
    tiled = {name: FORMATS[t.format] for name, t in plan.items() if t.layout == "tiles"}

    def quantize_input(name: str, x: Tensor) -> Tensor:
        return matmul_input(x, tiled[name]) if name in tiled else x

    quantized = WeightProvider(model, BundleWeights(path, plan), quantize_input, source.device)
    with path.open("r+b") as file:
        quantizer = _Quantizer(source, plan, sensitivity, file, resume_state, done)
        with quantizer.bar:
            # Tied embeddings come first, since every layer's input depends on them.
            for name, hessian in sensitivity.table_hessians.items():
                rows = MatrixRows(name, 0, plan[name].shape[0])
                quantizer.quantize(rows, partial(hessian.to, source.device))
            run_layerwise(quantized, passages, quantizer.visit)
        quantizer.save_progress()
    return plan


@dataclass
class _Quantizer:
    source: WeightProvider
    plan: Plan
    sensitivity: Sensitivity
    file: BinaryIO
    resume_state: ResumeState
    done: int  # matmuls come in the same order in every run, so a count says which are finished
    seen: int = 0

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        total = sum(m.weight.numel() for m in self.source.matrices.values() if not m.on_host)
        self.bar = progress("Quantizing", total, " weights")

    def visit(self, inputs: MatmulInputs) -> None:
        if inputs.rows.name not in self.sensitivity.table_hessians:
            squares = self.sensitivity.token_squares.get(inputs.rows.name)
            weights = token_weights(squares, _TOKEN_WEIGHT_POWER)
            self.quantize(inputs.rows, partial(inputs.hessian, weights))

    def quantize(self, rows: MatrixRows, hessian: Callable[[], Tensor]) -> None:
        """Rows that an earlier run finished are skipped, and need no Hessian."""
        stored = self.plan[rows.name]
        self.seen += 1
        if self.seen <= self.done:
            self.bar.update(len(rows) * stored.shape[1])
            return
        factored = Factored.of(hessian())
        for place, weight in self.source.slices(rows, values=_VALUES_AT_ONCE):
            blocks = gptq_quantize(weight, FORMATS[stored.format], factored)
            write_blocks(self.file, rows.name, stored, rows.first + place.start, blocks)
            self.bar.update(weight.numel())
        self.file.flush()
        self.done += 1
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save_progress()

    def save_progress(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.resume_state.write("done", (repr(self.plan), self.done))
        self._saved_at = time.monotonic()
