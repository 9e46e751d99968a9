"""The choices that an export takes, checked before any work. This imports no Torch."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import get_args

from edgellm.bundle.formats import FORMATS
from edgellm.bundle.manifest import Activations, Dialect, Method, Precision
from edgellm.bundle.state import KvPrecision
from edgellm.devices.profiles import Profile
from edgellm.errors import EdgellmError, one_of, whole_number
from edgellm.exporters.targets.abilities import Abilities, FolderFormat, abilities_of

DEFAULT_DEVICE = "cpu"  # the profile that stands for this machine's processor
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    method: Method
    kv_cache: KvPrecision
    max_bytes: int | None  # of the whole folder
    device: Profile
    abilities: Abilities
    activations: Activations
    dialect: Dialect

    @property
    def quantized(self) -> bool:
        return FORMATS[self.precision].quantized


def checked_recipe(
    precision: Precision,
    method: Method | None,
    kv_cache: KvPrecision | None,
    calibration: Path | None,
    max_size: int | str | None,
    device: Profile,
    folder_format: FolderFormat = "onnx",
    dialect: Dialect | None = None,
) -> Recipe:
    abilities = abilities_of(folder_format, device.provider)
    one_of("dialect", dialect or "linalg", get_args(Dialect))
    if dialect and not abilities.dialects:
        raise EdgellmError("Only MLIR has a dialect. Add --format mlir, or leave out --dialect.")
    activations = device.activations if abilities.fp16_activations else "fp32"
    activations = "fp32" if precision == "fp32" else activations
    if not abilities.any_kv_type:
        if kv_cache and kv_cache != activations:
            raise EdgellmError(
                f"For {folder_format} on {device.name}, the KV cache has the activations' type, "
                f"{activations}, and cannot be {kv_cache}. Leave out --kv-cache."
            )
        kv_cache = activations
    kv_cache = kv_cache or ("fp32" if precision == "fp32" else "fp16")
    # Round-to-nearest in 8 bits already drifts very little, and takes seconds.
    calibrated = precision == "int4" or (precision == "int8" and calibration is not None)
    method = method or ("gptq" if calibrated else "rtn")
    one_of("kv_cache", kv_cache, get_args(KvPrecision))
    one_of("precision", precision, get_args(Precision))
    one_of("method", method, get_args(Method))
    if not FORMATS[precision].quantized and (method == "gptq" or calibration):
        raise EdgellmError(f"{precision} weights need no calibration. Choose int4 or int8.")
    if calibration and method != "gptq":
        raise EdgellmError("The method rtn reads no calibration text. Leave out one of the two.")
    if max_size is not None and (precision, method) != ("int4", "gptq"):
        raise EdgellmError(
            "A size limit starts from int4 and widens what calibration finds to matter. Use the "
            "precision int4 and the method gptq."
        )
    max_bytes = None if max_size is None else parse_size(max_size)
    return Recipe(
        precision, method, kv_cache, max_bytes, device, abilities, activations, dialect or "linalg"
    )


def parse_size(size: int | str) -> int:
    if not isinstance(size, str):
        return whole_number("max_size", size, 1)
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) *([kmg]i?|)b?", size.strip().lower())
    if not match:
        raise EdgellmError(f"{size!r} is not a size. Write it like 220MB, 1.5GB or 512MiB.")
    return int(Decimal(match[1]) * _UNITS[match[2]])
