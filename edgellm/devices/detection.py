"""Which profile fits the machine at hand."""

import re
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edgellm import system
from edgellm.bundle.manifest import Provider
from edgellm.devices import host, nvidia
from edgellm.devices.profiles import PROVIDER_TRAITS, Profile, built_in, read_profile

# A container may hide the board's name. The chip then stands for its smallest board.
_CHIPS = {"tegra234": "Orin Nano", "tegra264": "Thor"}


@dataclass(frozen=True)
class Machine:
    profile: Profile
    board: str | None
    jetson_linux: str | None  # such as 36.4.7
    gpu: nvidia.Gpu | None


def detect(root: Path = Path("/")) -> Machine:
    board = system.read_text(root / "proc/device-tree/model")
    chips = system.read_text(root / "proc/device-tree/compatible")
    release_file = system.read_text(root / "etc/nv_tegra_release")
    release = re.search(r"R(\d+) .*?REVISION: ([\d.]+)", release_file)
    try:
        gpu = nvidia.first_gpu()
    except nvidia.NoGpu:
        gpu = None

    names = [board, *(name for chip, name in _CHIPS.items() if chip in chips)]
    if gpu:
        names += [gpu.name, "Orin Nano" if gpu.name == "Orin" else ""]
    if release and not gpu:
        names.append("Orin Nano")
    generic = built_in()["cuda" if gpu else "cpu"]
    profile = next(filter(None, map(_matching, names)), generic)
    memory = gpu.memory if gpu and not gpu.integrated else host.available_memory()
    profile = replace(profile, memory_gb=memory / 1e9)
    if gpu:
        profile = replace(profile, shared_memory=gpu.integrated)
    return Machine(profile, board or None, release and f"{release[1]}.{release[2]}", gpu)


def _matching(name: str) -> Profile | None:
    """The most exact pattern wins. Boards that differ only in memory are told apart by that."""
    found = [p for p in built_in().values() if p.matches and re.search(p.matches, name)]
    total = host.total_memory() / 1e9
    return min(
        found, key=lambda p: (-len(p.matches or ""), abs((p.memory_gb or 0) - total)), default=None
    )


def find_profile(device: str) -> Profile:
    return detect().profile if device == "auto" else read_profile(device)


def available_memory(provider: Provider) -> int:
    # WebGPU has no way to ask, and most of its GPUs share the host's memory.
    return (nvidia if PROVIDER_TRAITS[provider].uses_nvidia_driver else host).available_memory()
