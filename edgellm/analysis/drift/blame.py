"""Which layer each part of the drift comes from, and why.

The real bundle runs and gives the residual stream between its layers. Each Torch layer is then fed
the bundle's input to that layer, so that an error is charged only where it starts: once with the
original weights, once with the bundle's, and then with activations and KV quantized too. What still
separates the bundle from Torch is export error. Gradients turn each difference into KL.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from edgellm.analysis.drift.metrics import score
from edgellm.analysis.drift.passages import first_scored
from edgellm.bundle.graphs import residual_name
from edgellm.checkpoints.source import SourceModel
from edgellm.exporters.self_check.forced import run_forced
from edgellm.exporters.taps import TappedEngine
from edgellm.models.reference.gradients import backpropagate, on_gradient
from edgellm.models.reference.runner import Reference
from edgellm.models.reference.streaming import ActivationHook, WeightProvider
from edgellm.models.weights import tensors
from edgellm.progress import progress
from edgellm.quant.activations import activation_hook
from edgellm.quant.sources import read_bundle
from edgellm.runtime.model import Model

_PASSAGES = 2
_LOGITS_PER_RUN = 1 << 25
# Each cause is the change from the first of these runs to the second.
_CAUSES = {
    "weights": ("original", "weights"),
    "activations": ("weights", "activations"),
    "kv": ("weights", "kv"),
    "export": ("all", "bundle"),
}
_Run = tuple[Reference, ActivationHook | None]


@dataclass(frozen=True)
class Blame:
    """The KL, in nats a token, that one part of the model adds by each cause."""

    part: str  # "embedding", "layer N" or "head"
    total: float
    weights: float
    activations: float
    kv: float
    export: float


class CannotBlame(Exception):
    """Its message says why."""


def blame(model: Model, source_model: SourceModel, passages: list[list[int]]) -> list[Blame]:
    """The parts, worst first."""
    manifest = model.manifest
    stored = read_bundle(model.bundle)
    shapes = [{k: t.shape for k, t in tensors(m.model).items()} for m in (stored, source_model)]
    if shapes[0] != shapes[1]:
        raise CannotBlame("the reference's tensors are not the bundle's")
    layers = len(stored.model.stack())
    engine = TappedEngine(model.bundle, model.engine.provider, model.engine.threads)
    names = [residual_name(count) for count in range(layers + 1)]
    if not set(names) <= set(engine.taps):
        raise CannotBlame("the bundle's graph does not mark its layers; export it again")
    runs = _torch_runs(model, source_model, stored)
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(layers + 2, dtype=torch.float64))
    length = max(1, min(manifest.step_tokens, _LOGITS_PER_RUN // manifest.vocab_size))
    sampled = [passage[:-1][:length] for passage in passages[:: -(-len(passages) // _PASSAGES)]]
    with progress("Blaming", len(sampled) * (len(runs) + 1), "run") as bar:
        for ids in sampled:
            traced = engine.trace(ids, [len(ids)])
            results = {"bundle": [traced[name] for name in (*names, "logits")]}
            gradients = _gradients(source_model, ids)
            bar.update()
            for name, (reference, hook) in runs.items():
                run = partial(reference.logits, ids, hook=hook)
                results[name] = [part.output for part in run_forced(reference.model, traced, run)]
                bar.update()
            results["all"] = results[list(runs)[-1]]  # it quantizes all that the bundle does
            for cause, pair in _CAUSES.items():
                # A run that would quantize nothing more equals the one with the weights alone.
                before, after = (results.get(name, results["weights"]) for name in pair)
                totals[cause] += _divergences(before, after, gradients, first_scored(ids))

    tokens = sum(len(ids) - first_scored(ids) for ids in sampled)
    blames = []
    for index, part in enumerate(["embedding", *(f"layer {i}" for i in range(layers)), "head"]):
        causes = {cause: float(totals[cause][index]) / tokens for cause in _CAUSES}
        blames.append(Blame(part, sum(causes.values()), **causes))
    return sorted(blames, key=lambda entry: -entry.total)


def apportioned(blames: list[Blame], mean_kl: float) -> list[Blame]:
    """Scaled to add up to the measured KL. The estimates come from less text, and to second order,
    which overstates a large error."""
    factor = max(mean_kl, 0) / max(sum(entry.total for entry in blames), 1e-30)
    names = ("total", *_CAUSES)
    return [Blame(b.part, **{name: getattr(b, name) * factor for name in names}) for b in blames]


def _torch_runs(model: Model, source_model: SourceModel, stored: SourceModel) -> dict[str, _Run]:
    manifest = model.manifest
    hook = activation_hook(manifest, model.engine.kernels)
    float_kv = Reference(stored.model, stored.weights)
    quantized_kv = Reference(stored.model, stored.weights, manifest.kv_dtype)
    runs: dict[str, _Run] = {
        "original": (Reference(source_model.model, source_model.weights), None),
        "weights": (float_kv, None),
    }
    if hook:
        runs["activations"] = (float_kv, hook)
    if manifest.kv_dtype != "float32":
        runs["kv"] = (quantized_kv, None)
    if len(runs) == 4:
        runs["all"] = (quantized_kv, hook)
    return runs


def _gradients(source_model: SourceModel, ids: list[int]) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}

    def watch(x: Tensor, layers: int) -> Tensor:
        on_gradient(x, found.__setitem__, layers)
        return x

    provider = WeightProvider(source_model.model, source_model.weights)
    with source_model.model.tapped(watch):
        backpropagate(provider, ids, first=first_scored(ids))
    return found


def _divergences(
    before: list[Tensor], after: list[Tensor], gradients: dict[int, Tensor], first: int
) -> Tensor:
    """For each part, summed over the predictions from `first` on. The head's needs no estimate."""
    layers = [
        ((after[i] - before[i]) * gradients[i]).sum(1).double().square().sum() / 2
        for i in range(len(gradients))
    ]
    head = score(after[-1].numpy(), before[-1].numpy(), [0] * len(after[-1]))["kl"][first:].sum()
    return torch.stack([*layers, torch.tensor(head)])
