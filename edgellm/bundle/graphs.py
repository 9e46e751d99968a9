"""The names of a graph's inputs and outputs, and who supplies each input."""

from collections.abc import Iterable
from typing import Literal

from edgellm.bundle.state import KvState, StateSpec

InputKind = Literal[
    "step",  # from the packed tokens
    "state",  # a cache, bound to the same buffer as its output NAME.next
    "table_rows",  # rows of a host table, which the runtime looks up
    "source",  # cross-attention keys and values, from the encoder's graph
    "cache_layout",  # where positions lie in a KV cache, on a GPU and in IREE
]
InputKinds = dict[str, InputKind]  # by the input's name

STEP_INPUTS = ("ids", "slots", "positions", "lengths", "wanted", "starts", "spans", "types")
HIDDEN = "hidden"  # an encoder's second output
# An MLIR module's entry points: for any number of tokens, for one, and for an encoder.
STEP, DECODE, ENCODE = "step", "decode", "encode"
SEEN = "seen"  # an entry point's input: the sequence's positions so far
_RESIDUAL = "residual."


def residual_name(layers: int) -> str:
    """The graph's name for the residual stream after this many layers."""
    return f"{_RESIDUAL}{layers}"


def is_residual_name(name: str | None) -> bool:
    return str(name).startswith(_RESIDUAL)


def rows_input(table: str, key: str) -> str:
    """The graph's name for a host table's rows, at the indices in one of the step's inputs."""
    return f"{table}.rows" if key == "ids" else f"{table}.rows_at_{key}"


def lowering_inputs(state: Iterable[StateSpec], host_tables: Iterable[str]) -> InputKinds:
    """The inputs that a target may add to those that the model declares."""
    windows = {spec.window or 0 for spec in state if isinstance(spec, KvState)}
    layout = [f"{name}.{window}" for window in sorted(windows) for name in ("places", "held")]
    kinds: InputKinds = dict.fromkeys(["last", "end", SEEN, *layout], "cache_layout")
    return kinds | {rows_input(t, key): "table_rows" for t in host_tables for key in STEP_INPUTS}
