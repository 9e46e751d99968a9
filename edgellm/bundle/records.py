"""What every part of the manifest is made of."""

from typing import Annotated

import msgspec
from msgspec import Meta

Size = Annotated[int, Meta(ge=1, lt=2**31)]
Count = Annotated[int, Meta(ge=0)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass
