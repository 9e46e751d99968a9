"""What a bundle is built for, as data: the built-in profiles, and a user's own file."""

import json
import unicodedata
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from edgellm.bundle.manifest import ARCHITECTURE, Activations, Provider
from edgellm.errors import EdgellmError
from edgellm.text_files import read_text


class ProviderTraits(NamedTuple):
    oldest_onnxruntime: tuple[int, int]  # the first version that has its graph's operators
    gpu_architecture: str | None = None  # that MLIR is compiled for, unless a profile names one
    uses_nvidia_driver: bool = False


PROVIDER_TRAITS: dict[Provider, ProviderTraits] = {
    "cpu": ProviderTraits((1, 23)),
    "cuda": ProviderTraits((1, 23), "sm_75", True),  # the driver recompiles for any later GPU
    "webgpu": ProviderTraits((1, 32), "vulkan"),
}
_RUNS_ON = {"sm": "cuda", "vu": "webgpu"}  # by an architecture's first letters
_MAX_CHARACTERS = 1 << 16

_Positive = Annotated[float, Meta(gt=0, le=1e6)]
_EXPECTED = {
    "name": "a text of 1 to 200 characters",
    "provider": '"cpu", "cuda" or "webgpu"',
    "activations": '"fp32" or "fp16"',
    "onnxruntime": 'a version in quotes, such as "1.23"',
    "memory_gb": "a number above 0 and up to a million, with no quotes or unit, such as 7.4",
    "bandwidth_gb_s": "a number above 0 and up to a million, with no quotes or unit, such as 68",
    "shared_memory": "true or false, with no quotes",
    "matches": "a text",
    "architecture": '"x86-64-v2", "x86-64-v3", "aarch64", "vulkan" or a GPU\'s, such as "sm_87"',
}
# Control codes, line breaks and halves of a character would act on a terminal, or split a log.
_NOT_TEXT = {"Cc", "Cs", "Zl", "Zp"}


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"\S", max_length=200)]
    provider: Provider
    activations: Activations = "fp32"
    onnxruntime: Annotated[str, Meta(pattern=r"^\d{1,3}\.\d{1,3}(\.\d+)?\Z")] | None = None
    memory_gb: _Positive | None = None  # that a model may use, once the system has its share
    bandwidth_gb_s: _Positive | None = None
    shared_memory: bool = False  # between the CPU and the GPU
    matches: str | None = None  # a pattern for the name of the board or the GPU
    architecture: Annotated[str, Meta(pattern=ARCHITECTURE)] | None = None  # to compile MLIR for

    def __post_init__(self) -> None:
        if any(unicodedata.category(character) in _NOT_TEXT for character in self.name):
            raise ValueError("its name must be one line, with no tabs or control codes")
        if not self.has_gpu and self.activations != "fp32":
            raise ValueError("the CPU has only fp32 activations")
        if self.architecture and _RUNS_ON.get(self.architecture[:2], "cpu") != self.provider:
            raise ValueError(f"{self.provider} does not run {self.architecture}")
        if self.oldest_onnxruntime < (oldest := self.traits.oldest_onnxruntime):
            raise ValueError(f"{self.provider} needs onnxruntime {oldest[0]}.{oldest[1]} or later")

    @property
    def traits(self) -> ProviderTraits:
        return PROVIDER_TRAITS[self.provider]

    @property
    def has_gpu(self) -> bool:
        return self.traits.gpu_architecture is not None

    @property
    def oldest_onnxruntime(self) -> tuple[int, int]:
        return version_of(self.onnxruntime) if self.onnxruntime else self.traits.oldest_onnxruntime


def version_of(text: str) -> tuple[int, int]:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


def built_in() -> dict[str, Profile]:
    content = Path(__file__).with_name("profiles.json").read_bytes()
    return {profile.name: profile for profile in msgspec.json.decode(content, type=list[Profile])}


def read_profile(device: str) -> Profile:
    """A built-in profile by its name, or a JSON file."""
    if device in (known := built_in()):
        return known[device]
    path = Path(device).expanduser()
    if path.suffix.lower() != ".json" and not path.is_file():
        raise EdgellmError(
            f"There is no device {device!r}. Name a profile's JSON file, auto, or one of "
            f"{', '.join(known)}."
        )
    text = read_text(path, _MAX_CHARACTERS + 1)
    try:
        return Profile(**_checked_fields(text))
    except ValueError as error:
        raise EdgellmError(f"{device} is not a device profile: {error}.") from error


def _checked_fields(text: str) -> dict[str, Any]:
    """Each field is checked alone, so that a message can say what that field takes."""
    example = '{"name": "My board", "provider": "cpu"}'
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"it has over {_MAX_CHARACTERS:,} characters")
    try:
        given = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON at line {error.lineno}, column {error.colno}. Write it like "
            f"{example}, with double quotes, no comments and no comma after the last field"
        ) from error
    except (ValueError, RecursionError):  # a number or a nesting too large for Python
        given = None
    if not isinstance(given, dict):
        raise ValueError(f"it must be one JSON object, such as {example}")
    fields = {field.name: field for field in msgspec.structs.fields(Profile)}
    checked = {}
    for name, value in given.items():
        if name not in fields:
            raise ValueError(f"it has an unknown field, {_shown(name)}. Use {', '.join(fields)}")
        try:
            checked[name] = msgspec.convert(value, fields[name].type)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ValueError(f"{name} must be {_EXPECTED[name]}, not {_shown(value)}") from error
    for name, field in fields.items():
        if field.required and name not in given:
            raise ValueError(f"it needs a {name}, which is {_EXPECTED[name]}")
    return checked


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
