"""Giving each matrix the width that makes the most of a budget of bytes."""

from itertools import pairwise

from msgspec.structs import replace

from edgellm.bundle.manifest import BITS, Format, Target
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.experts import ExpertMatrix
from edgellm.models.weights import matrices
from edgellm.quant.layouts import stock_experts
from edgellm.quant.weights_file import file_bytes, plan_tensors, rtn_formats, stored_bytes

_WIDTHS: dict[str, list[Format]] = {"tiles": ["int4", "int5", "int8"], "rows": ["int4", "int8"]}
# INT8 is to stay under a KL of 0.004, and costs are estimates.
_INT8_KL = 0.003
_LEAST_CONCENTRATION = 1.5


def narrowest(model: LanguageModel) -> dict[str, Format]:
    """Plain INT4, head included: that is sensitive to plain rounding, but its cost is measured."""
    own = matrices(model)
    head = model.head_name if model.head_name in own else model.table_name
    return rtn_formats(model, "int4") | {head: "int4"}


def choose_bit_widths(
    model: LanguageModel, costs: dict[str, float], budget: int, provider: Target
) -> dict[str, Format]:
    """Widen whatever removes the most KL for its bytes. Each bit leaves a quarter of the error."""
    formats = narrowest(model)
    plan = plan_tensors(model, formats, provider)
    spare, offers = budget - file_bytes(plan), []
    fixed = stock_experts(model, formats, provider)
    for name in (
        name for name, m in matrices(model).items() if not m.on_host and name not in fixed
    ):
        for old, new in pairwise(_WIDTHS[plan[name].layout]):
            more = stored_bytes(replace(plan[name], format=new))[0]
            more -= stored_bytes(replace(plan[name], format=old))[0]
            gain = costs[name] * (4.0 ** (4 - BITS[old]) - 4.0 ** (4 - BITS[new]))
            offers.append((gain / more, name, old, new, more))
    for _, name, old, new, more in sorted(offers, key=lambda offer: -offer[0]):
        if formats[name] == old and more <= spare:
            formats[name], spare = new, spare - more
    return formats


def int8_formats(model: LanguageModel, costs: dict[str, float]) -> dict[str, Format]:
    """INT8, with fp16 for the costliest matrices if the KL that all `costs` add up to is too high.

    A matrix must have well over its share of the KL. Otherwise the bundle would only grow in step
    with what it gains, and fp16 throughout is the better choice.
    """
    formats, modules = rtn_formats(model, "int8"), matrices(model)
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
        formats[name], total = "fp16", total - costs[name]
    return formats
