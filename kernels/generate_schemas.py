"""Writes ops/schemas.h from the ops' schemas: `python kernels/generate_schemas.py`.

The header is committed, since the build that `pip install` runs has no Torch.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from edgellm.ops.schema import SCHEMAS, Cache, Indices, Scales, Schema, Weight

HEADER = Path(__file__).parent / "ops" / "schemas.h"
_TYPES = {Indices: "Int64", Scales: "Half", Weight: "Any", Cache: "Any"}
_VARIANT_TYPES = {"float32": "Float", "float16": "Half", "int8": "Int8", "uint8": "Uint8"}
_NUMBERS = {int: "int64_t", float: "float"}


def header(schemas: Iterable[Schema]) -> str:
    in_order = sorted(schemas, key=lambda schema: schema.name)
    structs = "\n\n".join("\n".join(_struct(schema)) for schema in in_order)
    return f"""\
// Generated from edgellm/ops by `python kernels/generate_schemas.py`. Do not edit.
// clang-format off
#pragma once

#include "ort/node.h"

namespace edgellm::schema {{

{structs}

}}  // namespace edgellm::schema
"""


def _struct(schema: Schema) -> Iterator[str]:
    attributes = {k: kind for k, kind in schema.attributes.items() if k not in schema.hints}
    yield f"struct {schema.op_type} {{"
    for index, name in enumerate(schema.inputs):
        yield f"  static constexpr Input {name}{{{index}}};"
    for name, kind in attributes.items():
        default = f"{_NUMBERS[kind]}({schema.defaults[name]})" if name in schema.defaults else "{}"
        yield f'  static constexpr Attribute<{_NUMBERS[kind]}> {name}{{"{name}", {default}}};'
    required = sum(k in schema.arguments and k not in schema.options for k in schema.inputs)
    numbers = (_list(k for k in attributes if attributes[k] is kind) for kind in _NUMBERS)
    listed = ", ".join(numbers)
    yield "  static std::vector<Signature> signatures() {"
    yield "    return {"
    for dtype, kernel in schema.kernels.items():
        types: dict[Any, str] = dict(_TYPES)
        if dtype and schema.typed_by:
            types[schema.inputs[schema.typed_by]] = _VARIANT_TYPES[dtype]
        inputs, outputs = (
            _list(f"Type::{types.get(kind, 'Float')}" for kind in kinds)
            for kinds in (schema.inputs.values(), schema.outputs)
        )
        yield f'      {{"{kernel}", {inputs}, {required}, {outputs},'
        yield f"       {listed}}},"
    yield "    };"
    yield "  }"
    yield "};"


def _list(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


if __name__ == "__main__":
    HEADER.write_text(header(SCHEMAS.values()))
