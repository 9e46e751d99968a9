"""The inputs that a graph takes from a step, host tables' rows among them."""

from edgellm.bundle.folder import Bundle
from edgellm.bundle.graphs import STEP_INPUTS, InputKinds, rows_input
from edgellm.bundle.rows import WeightsReader
from edgellm.runtime.cache.state import Inputs


class StepInputs:
    def __init__(self, bundle: Bundle, names: set[str], declared: InputKinds) -> None:
        """`names` are all of the graph's inputs. A migrated manifest declares more than those."""
        manifest = bundle.manifest
        kinds = {name: declared.get(name) for name in names}
        self.names = names
        self._step = [name for name in STEP_INPUTS if kinds.get(name) == "step"]
        self._reader = WeightsReader(bundle.weights)
        self._tables = {
            rows_input(name, key): (manifest.tensors[name], key)
            for name in manifest.host_tables
            for key in STEP_INPUTS
            if name in manifest.tensors and kinds.get(rows_input(name, key)) == "table_rows"
        }
        supplied = {name for name in names if kinds[name] in {"source", "cache_layout"}}
        self.state = names - {*self._step, *self._tables, *supplied}  # and any that is undeclared

    def __call__(self, step: Inputs) -> Inputs:
        inputs = {name: step[name] for name in self._step if name in step}
        for name, (table, key) in self._tables.items():
            inputs[name] = self._reader.rows(table, ((i, i + 1) for i in step[key].tolist()))
        return inputs
