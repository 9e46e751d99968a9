"""What a target can do with each op, and the refusal of a model that needs more."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from edgellm.errors import EdgellmError
from edgellm.ops.schema import Schema


@dataclass(frozen=True)
class Lowering:
    function: Any = None  # None keeps the node, for its kernel or its fallback
    options: Collection[str] | None = ()  # the optional arguments that it honours; None for all


@dataclass(frozen=True)
class Lowerings:
    target: str
    ops: dict[str, Lowering] = field(default_factory=dict)
    way_out: str = "Leave out --format, and any --device with a GPU."

    def register(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adds a complete lowering of the op that `function` is named after."""
        self.ops[function.__name__] = Lowering(function, options=None)
        return function

    def check(self, calls: Iterable[tuple[Schema, Any]]) -> None:
        """Each call has an op's arguments by name."""
        lacking = {need for schema, call in calls for need in self._lacking(schema, call)}
        if lacking:
            raise EdgellmError(
                f"This model needs {' and '.join(sorted(lacking))}, which edgellm lacks for "
                f"{self.target}. {self.way_out}"
            )

    def _lacking(self, schema: Schema, call: Any) -> Iterator[str]:
        if schema.name not in self.ops:
            yield schema.name
        elif (supported := self.ops[schema.name].options) is not None:
            for name, unused in schema.options.items():
                if name not in supported and getattr(call, name) != unused:
                    yield f"{schema.name} with `{name}`"
