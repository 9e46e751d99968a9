"""How much of the weights file takes memory while a bundle runs."""

from dataclasses import dataclass

from edgellm.models.language_model import LanguageModel
from edgellm.models.reference.model_stats import ModelStats
from edgellm.models.weights import matrices
from edgellm.quant.weights_file import Plan, stored_bytes


@dataclass(frozen=True)
class Residency:
    """In bytes. A table that is only looked up stays on disk."""

    resident: int
    per_token: int  # of the experts, only those that it is routed to
    scales: int


def residency(model: LanguageModel, stats: ModelStats, plan: Plan) -> Residency:
    named = matrices(model)
    read = {matmul.weight: matmul.read for matmul in stats.matmuls}
    resident = per_token = scales = 0
    for name, stored in plan.items():
        fraction = read.get(name, 0) / named[name].size if name in named else 1
        sizes = stored_bytes(stored) if fraction else (0, 0)
        resident += sum(sizes)
        per_token += int(sum(sizes) * fraction)
        scales += sizes[1]
    return Residency(resident, per_token, scales)
