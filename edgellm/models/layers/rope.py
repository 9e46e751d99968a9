"""Rotary position angles, plain and scaled."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgellm.errors import EdgellmError
from edgellm.models.layers.weighted import register_computed
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import unsupported

# "finetuned" is a note that some YaRN checkpoints carry.
_COMMON = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", "finetuned"}
_OPTIONS = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "proportional": {"factor", "partial_rotary_factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate"}
    | {"mscale", "mscale_all_dim"},
}


class Angles(NamedTuple):
    cos: Tensor  # [tokens, pairs]
    sin: Tensor

    def select(self, rows: Indices) -> "Angles":
        return Angles(select(self.cos, rows), select(self.sin, rows))


class Rope(nn.Module):
    """`context` is the length that the scaling reaches; `positions` is the config's figure."""

    table: Tensor

    def __init__(self, parameters: Mapping[str, Any], head_size: int, positions: int) -> None:
        super().__init__()
        _check(parameters, head_size)
        self.kind = parameters["rope_type"]
        self.theta = parameters["rope_theta"]
        self.head_size = head_size
        self.positions = positions
        trained = parameters.get("original_max_position_embeddings") or positions
        self.factor = parameters.get("factor") or positions / trained
        self.magnitude = _yarn_magnitude(parameters, self.factor) if self.kind == "yarn" else 1.0
        reach = {"linear": trained, "dynamic": positions, "yarn": trained}.get(self.kind, 0)
        self.context = max(positions, int(reach * self.factor))

        with torch.device("cpu"):
            exponents = torch.arange(0, head_size, 2).float() / head_size
            frequencies = 1 / self.theta**exponents
            if self.kind == "linear":
                frequencies = frequencies / self.factor
            elif self.kind == "proportional":
                # Pairs span the whole head, and the slow ones do not rotate.
                frequencies = frequencies / (parameters.get("factor") or 1)
                frequencies[int(parameters.get("partial_rotary_factor", 1) * head_size // 2) :] = 0
            elif self.kind in {"llama3", "yarn"}:
                ramp = _llama3_ramp if self.kind == "llama3" else _yarn_ramp
                kept = ramp(parameters, frequencies, trained)
                frequencies = frequencies / self.factor * (1 - kept) + frequencies * kept
        # Dynamic frequencies follow the length, so the graph computes them from the exponents.
        register_computed(self, table=exponents if self.kind == "dynamic" else frequencies)

    def forward(self, step: Step) -> Angles:
        frequencies = self.table
        if self.kind == "dynamic":
            lengths = step.lengths.float().clamp(min=self.positions)[:, None]
            stretch = self.factor * lengths / self.positions - (self.factor - 1)
            theta = self.theta * stretch ** (self.head_size / (self.head_size - 2))
            frequencies = 1 / theta**self.table
        angles = step.positions.float()[:, None] * frequencies
        if self.magnitude == 1:
            return Angles(angles.cos(), angles.sin())
        return Angles(angles.cos() * self.magnitude, angles.sin() * self.magnitude)


class Ropes(nn.ModuleDict):
    """A RoPE for each type of layer."""

    def __init__(self, layer_types: Sequence[str], make: Callable[[str], Rope]) -> None:
        super().__init__({kind: make(kind) for kind in dict.fromkeys(layer_types)})
        self.layer_types = layer_types

    def forward(self, step: Step) -> list[Angles]:
        """Each layer's angles."""
        angles = {kind: rope(step) for kind, rope in self.items()}
        return [angles[kind] for kind in self.layer_types]


def rotate_interleaved(x: Tensor, angles: Angles, head_size: int) -> Tensor:
    """Rotates adjacent pairs at the end of each head, where `ops.rotary` pairs two halves."""
    heads = x.unflatten(1, (-1, head_size))
    fixed = head_size - 2 * angles.cos.shape[1]
    pairs = heads[:, :, fixed:].unflatten(2, (-1, 2))
    a, b = pairs[..., 0], pairs[..., 1]
    cos, sin = angles.cos[:, None], angles.sin[:, None]
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)
    return (torch.cat([heads[:, :, :fixed], rotated], dim=2) if fixed else rotated).flatten(1)


def _check(parameters: Mapping[str, Any], head_size: int) -> None:
    kind = parameters["rope_type"]
    if kind not in _OPTIONS:
        raise unsupported("rope_type", kind, ", ".join(_OPTIONS))
    for name, value in parameters.items():
        neutral = value is None or (name in {"partial_rotary_factor", "factor"} and value == 1)
        if name not in _COMMON | _OPTIONS[kind] and not neutral:
            raise unsupported(f"the {kind} RoPE option {name}", value)
    if head_size % 2:
        raise EdgellmError(f"RoPE needs an even head size, and config.json gives {head_size}.")


def _llama3_ramp(parameters: Mapping[str, Any], frequencies: Tensor, trained: int) -> Tensor:
    """How much of each frequency stays unscaled, by its turns over the trained length."""
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    turns = trained * frequencies / (2 * math.pi)
    return ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)


def _yarn_ramp(parameters: Mapping[str, Any], frequencies: Tensor, trained: int) -> Tensor:
    """The same for YaRN, whose ramp is linear in the pair's index."""
    head_size = 2 * len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(trained / (2 * math.pi * turns), parameters["rope_theta"])

    first = pair_that_makes(parameters.get("beta_fast") or 32)
    last = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - ((torch.arange(head_size // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_magnitude(parameters: Mapping[str, Any], factor: float) -> float:
    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth
