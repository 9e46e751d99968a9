"""Typed configs."""

from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from edgellm.models.unsupported import unsupported

T = TypeVar("T")
MAX_LAYERS = 1024
Layers = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]

# Keys of any config.json that do not describe the model's arithmetic.
_METADATA = {"model_type", "architectures", "dtype", "torch_dtype", "transformers_version"}
_METADATA |= {"_name_or_path"}


class FamilyConfig(msgspec.Struct, frozen=True):
    """The config of a family that transformers lacks."""

    model_type: ClassVar[str] = ""  # if it differs from the name of the family's file

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "FamilyConfig":
        for name in sorted(settings.keys() - _METADATA - set(cls.__struct_fields__)):
            if not name.endswith("_token_id"):
                raise unsupported(name, settings[name], ", ".join(cls.__struct_fields__))
        return msgspec.convert(settings, cls)


def required(value: T | None) -> T:
    """For a field that transformers types as optional, and usually fills in."""
    if value is None:
        raise ValueError("a required field is null")
    return value
