"""Fitting a calibrated bundle into its size."""

import math

from edgellm.bundle.manifest import StoredTensor
from edgellm.errors import EdgellmError
from edgellm.exporters.contents import Contents
from edgellm.exporters.recipe import Recipe
from edgellm.models.language_model import LanguageModel
from edgellm.quant.calibration.bit_widths import choose_bit_widths, narrowest
from edgellm.quant.weights_file import file_bytes, plan_tensors, rtn_formats


class Budget:
    """Without a limit, the weights take no more than they do when plainly rounded."""

    def __init__(self, model: LanguageModel, recipe: Recipe, contents: Contents) -> None:
        self._model, self._recipe, self._contents = model, recipe, contents
        if recipe.max_bytes is None:
            return
        least = contents.folder_bytes(plan_tensors(model, narrowest(model), recipe.provider))
        if least > recipe.max_bytes:
            raise EdgellmError(
                f"This model takes {least:,} bytes with every matrix at its narrowest, and the "
                f"limit is {recipe.max_bytes:,}. Allow {math.ceil(least / 1e5) / 10}MB or more."
            )

    def plan(self, costs: dict[str, float]) -> dict[str, StoredTensor]:
        model, limit = self._model, self._recipe.max_bytes
        provider = self._recipe.provider
        plain = plan_tensors(model, rtn_formats(model, self._recipe.precision), provider)
        if self._recipe.precision != "int4":
            return plain
        room = file_bytes(plain) if limit is None else limit
        while True:
            plan = plan_tensors(model, choose_bit_widths(model, costs, room, provider), provider)
            # The other files are small, but their size depends a little on the widths.
            excess = 0 if limit is None else self._contents.folder_bytes(plan) - limit
            if excess <= 0:
                return plan
            room = file_bytes(plan) - excess
