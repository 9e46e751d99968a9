"""Giving each matrix the width that makes the most of a budget of bytes."""

from itertools import pairwise

from msgspec.structs import replace

from edgellm.bundle.manifest import BITS, Format, Target
from edgellm.models.language_model import LanguageModel
from edgellm.models.weights import matrices
from edgellm.quant.layouts import stock_experts
from edgellm.quant.weights_file import file_bytes, plain_formats, plan_tensors, stored_bytes

_WIDTHS: dict[str, list[Format]] = {"tiles": ["int4", "int5", "int8"], "rows": ["int4", "int8"]}


def narrowest(model: LanguageModel) -> dict[str, Format]:
    """Plain INT4, head included: that is sensitive to plain rounding, but its cost is measured."""
    own = matrices(model)
    head = model.head_name if model.head_name in own else model.table_name
    return plain_formats(model, "int4") | {head: "int4"}


def choose_widths(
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
