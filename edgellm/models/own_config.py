"""The config of a family that transformers lacks."""

from typing import Annotated, Any, ClassVar

import msgspec

from edgellm.models.unsupported import unsupported

MAX_LAYERS = 1024
Layers = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]

# Keys of any config.json that do not describe the model's arithmetic.
_NOTES = {"model_type", "architectures", "dtype", "torch_dtype", "transformers_version"}
_NOTES |= {"_name_or_path"}


class OwnConfig(msgspec.Struct, frozen=True):
    model_type: ClassVar[str]

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "OwnConfig":
        for name in sorted(settings.keys() - _NOTES - set(cls.__struct_fields__)):
            if not name.endswith("_token_id"):
                raise unsupported(name, settings[name], ", ".join(cls.__struct_fields__))
        return msgspec.convert(settings, cls)
