"""Fitting a calibrated bundle into its size."""

import hashlib
import math

from edgellm.bundle.manifest import FileDigest
from edgellm.errors import EdgellmError
from edgellm.exporters.contents import Contents
from edgellm.exporters.targets.base import Target
from edgellm.quant.calibration.bit_widths import choose_bit_widths, narrowest
from edgellm.quant.weights_file import Plan, file_bytes, plan_tensors, rtn_formats


def check_budget(contents: Contents, target: Target) -> None:
    if (limit := target.recipe.max_bytes) is None:
        return
    model = contents.source_model.model
    least = _folder_bytes(contents, target, plan_tensors(model, narrowest(model), target))
    if least > limit:
        raise EdgellmError(
            f"This model takes {least:,} bytes with every matrix at its narrowest, and the "
            f"limit is {limit:,}. Allow {math.ceil(least / 1e5) / 10}MB or more."
        )


def plan_within_budget(contents: Contents, target: Target, costs: dict[str, float]) -> Plan:
    """Without a limit, the weights take no more than they do with round-to-nearest."""
    model = contents.source_model.model
    limit = target.recipe.max_bytes
    plan = plan_tensors(model, rtn_formats(model, target.recipe.precision), target)
    if target.recipe.precision != "int4":
        return plan
    room = file_bytes(plan) if limit is None else limit
    while True:
        plan = plan_tensors(model, choose_bit_widths(model, costs, room, target), target)
        # The other files are small, but their size depends a little on the bit widths.
        if limit is None or (excess := _folder_bytes(contents, target, plan) - limit) <= 0:
            return plan
        room = file_bytes(plan) - excess


def _folder_bytes(contents: Contents, target: Target, plan: Plan) -> int:
    weights = FileDigest(file_bytes(plan), hashlib.sha256().hexdigest())
    return weights.size + sum(map(len, target.files(contents, plan, weights).values()))
