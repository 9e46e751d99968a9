"""The JSON Schema that holds a reply to valid tool calls."""

from edgellm.errors import EdgellmError, RunFailed, TooCostly
from edgellm.runtime.model import Model
from edgellm.runtime.sampling.constraints import Constraint
from edgellm.server.errors import Json
from edgellm.server.schemas import Function

_MAX_CALLS = 8


def call_schema(model: Model, functions: list[Function], *, several: bool) -> Json:
    """A list of calls, each with arguments that its function's schema allows."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                # With its own $id, a schema keeps its references when it is inside another.
                "arguments": _enforceable(model, function) | {"$id": f"urn:tool:{index}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    limits = {"minItems": 1, "maxItems": _MAX_CALLS if several else 1}
    return {"type": "array", "items": {"anyOf": calls}} | limits


def _enforceable(model: Model, function: Function) -> Json:
    schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
    try:
        Constraint(model.vocabulary, "json_schema", schema)
    except (TooCostly, RunFailed):  # they end the request, whatever the other tools are
        raise
    except EdgellmError as error:
        if function.strict:
            raise EdgellmError(f"The function {function.name} is strict. {error}") from error
        return {"type": "object"}
    return schema
