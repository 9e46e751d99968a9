"""Mixed precision: giving each matrix the bit width that makes the most of a size budget."""

from itertools import pairwise

from edgellm.bundle.formats import Formats, quantized_formats
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.experts import ExpertMatrix
from edgellm.models.weights import matrices
from edgellm.quant.weights_file import WeightLayout, file_bytes, plan_tensors, rtn_formats

# INT8 is to stay under a KL of 0.004, and costs are estimates.
_INT8_KL = 0.003
_LEAST_CONCENTRATION = 1.5


def narrowest(model: LanguageModel) -> Formats:
    """INT4 throughout. RTN keeps the LM head in INT8, but here its measured cost decides."""
    head = model.head_name if model.head_name in matrices(model) else model.table_name
    return rtn_formats(model, "int4") | {head: "int4"}


def choose_bit_widths(
    model: LanguageModel, costs: dict[str, float], budget: int, target: WeightLayout
) -> Formats:
    """Widen whatever removes the most KL for its bytes. Each bit leaves a quarter of the error."""
    formats = narrowest(model)
    plan = plan_tensors(model, formats, target)
    fixed = target.fixed_formats(model, formats)
    upgrades = []
    for name, matrix in matrices(model).items():
        if matrix.on_host or name in fixed:
            continue
        shape, layout = plan[name].shape, plan[name].layout
        for old, new in pairwise(quantized_formats(layout)):
            extra = sum(new.sizes(shape, layout)) - sum(old.sizes(shape, layout))
            gain = costs[name] * (4.0 ** (4 - old.bits) - 4.0 ** (4 - new.bits))
            upgrades.append((gain / extra, name, old, new, extra))
    spare = budget - file_bytes(plan)
    for _, name, old, new, extra in sorted(upgrades, key=lambda upgrade: -upgrade[0]):
        if formats[name] == old.name and extra <= spare:
            formats[name] = new.name
            spare -= extra
    return formats


def int8_formats(model: LanguageModel, costs: dict[str, float]) -> Formats:
    """INT8, with fp16 for the costliest matrices if the KL that all `costs` add up to is too high.

    A matrix must have well over its share of the KL. Otherwise the bundle would only grow in step
    with what it gains, and fp16 throughout is the better choice.
    """
    formats = rtn_formats(model, "int8")
    modules = matrices(model)
    total = sum(costs.values())
    average = total / sum(module.size for module in modules.values() if not module.on_host)
    per_weight = {
        name: costs[name] / module.size
        for name, module in modules.items()
        if not isinstance(module, ExpertMatrix)  # a layer's experts need one kind of format
    }
    for name in sorted(per_weight, key=lambda name: -per_weight[name]):
        if total <= _INT8_KL or per_weight[name] < _LEAST_CONCENTRATION * average:
            break
        formats[name] = "fp16"
        total -= costs[name]
    return formats
