"""What a bundle is built for, as data: the built-in profiles, and a user's own file."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from edgellm.bundle.manifest import ARCHITECTURE, Activations, Provider
from edgellm.errors import EdgellmError
from edgellm.text_files import read_text

# The first versions that have the operators of each provider's graph.
_OLDEST = {"cpu": (1, 23), "cuda": (1, 23), "webgpu": (1, 32)}
_RUNS_ON = {"sm": "cuda", "vu": "webgpu"}  # by an architecture's first letters
_MOST_CHARACTERS = 1 << 16

_Positive = Annotated[float, Meta(gt=0, le=1e6)]


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[\w .-]{1,64}$")]
    provider: Provider
    activations: Activations = "fp32"
    onnxruntime: Annotated[str, Meta(pattern=r"^\d{1,3}\.\d{1,3}(\.\d+)?$")] | None = None
    memory_gb: _Positive | None = None  # that a model may use, once the system has its share
    bandwidth_gb_s: _Positive | None = None
    shared_memory: bool = False  # between the CPU and the GPU
    matches: str | None = None  # a pattern for the name of the board or the GPU
    architecture: Annotated[str, Meta(pattern=ARCHITECTURE)] | None = None  # to compile MLIR for

    def __post_init__(self) -> None:
        if self.provider == "cpu" and self.activations != "fp32":
            raise ValueError("the CPU has only fp32 activations")
        if self.architecture and _RUNS_ON.get(self.architecture[:2], "cpu") != self.provider:
            raise ValueError(f"{self.provider} does not run {self.architecture}")
        if self.oldest_onnxruntime < (oldest := _OLDEST[self.provider]):
            raise ValueError(f"{self.provider} needs onnxruntime {oldest[0]}.{oldest[1]} or later")

    @property
    def oldest_onnxruntime(self) -> tuple[int, int]:
        return version_of(self.onnxruntime) if self.onnxruntime else _OLDEST[self.provider]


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
    try:
        return msgspec.json.decode(read_text(path, _MOST_CHARACTERS), type=Profile)
    except msgspec.DecodeError as error:
        raise EdgellmError(f"{device} is not a device profile: {error}. Mend it.") from error
