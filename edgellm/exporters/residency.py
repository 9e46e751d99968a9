"""How much of the weights file takes memory while a bundle runs."""

from dataclasses import dataclass

from edgellm.bundle.manifest import StoredTensor
from edgellm.models.language_model import LanguageModel
from edgellm.models.reference.model_stats import ModelStats
from edgellm.models.weights import matrices
from edgellm.quant.weights_file import stored_bytes


@dataclass(frozen=True)
class Residency:
    """In bytes. A table that is only looked up stays on disk."""

    resident: int
    per_token: int  # of the experts, only the chosen ones
    scales: int


def residency(model: LanguageModel, stats: ModelStats, plan: dict[str, StoredTensor]) -> Residency:
    own, read = matrices(model), {id(p.weight): p.read for p in stats.products}
    resident = per_token = scales = 0
    for name, stored in plan.items():
        share = read.get(id(own[name].weight), 0) / own[name].size if name in own else 1
        sizes = stored_bytes(stored) if share else (0, 0)
        resident += sum(sizes)
        per_token += int(sum(sizes) * share)
        scales += sizes[1]
    return Residency(resident, per_token, scales)
