"""The inputs that a graph takes from a step, host tables' rows among them."""

from collections.abc import Mapping
from typing import Any

from edgellm.bundle.folder import Bundle
from edgellm.bundle.graphs import STEP_INPUTS, rows_input
from edgellm.bundle.rows import WeightsReader
from edgellm.runtime.cache.state import Inputs


class StepInputs:
    def __init__(self, bundle: Bundle, names: set[str]) -> None:
        """`names` are all of the graph's inputs, and `others` those that a step does not give."""
        manifest = bundle.manifest
        self._own = [name for name in STEP_INPUTS if name in names]
        self._reader = WeightsReader(bundle.weights)
        self._tables = {
            rows_input(name, key): (manifest.tensors[name], key)
            for name in manifest.host_tables
            for key in STEP_INPUTS
            if name in manifest.tensors and rows_input(name, key) in names
        }
        self.others = names - {*self._own, *self._tables}

    def __call__(self, step: Mapping[str, Any]) -> Inputs:
        inputs = {name: step[name] for name in self._own if name in step}
        for name, (table, key) in self._tables.items():
            inputs[name] = self._reader.rows(table, ((i, i + 1) for i in step[key].tolist()))
        return inputs
