"""The instruction sets that an MLIR bundle is compiled for."""

import platform

import numpy as np

from edgellm.devices import nvidia
from edgellm.devices.profiles import Profile
from edgellm.errors import EdgellmError


def host_architectures() -> list[str]:
    """What this CPU runs, best first."""
    machine = platform.machine().lower()
    if machine in {"aarch64", "arm64"}:
        return ["aarch64"]
    if machine not in {"x86_64", "amd64"}:
        raise EdgellmError(f"MLIR bundles run on x86-64 and aarch64, not {machine}. Use ONNX.")
    simd = np.show_config(mode="dicts")["SIMD Extensions"]
    has_avx2 = {"AVX2", "X86_V3"} & {*simd.get("baseline", ()), *simd.get("found", ())}
    return ["x86-64-v3", "x86-64-v2"] if has_avx2 else ["x86-64-v2"]


def architecture_of(device: Profile) -> str:
    return device.architecture or device.traits.gpu_architecture or host_architectures()[0]


def why_not_here(architecture: str) -> str | None:
    """None if this machine has such a processor. Whether it has Vulkan shows only on trying."""
    if architecture.startswith("sm_"):
        try:
            gpu = nvidia.first_gpu()
        except nvidia.NoGpu as error:
            return str(error)
        found = 10 * gpu.capability[0] + gpu.capability[1]
        return None if found >= int(architecture[3:]) else f"{gpu.name} is only sm_{found}"
    if architecture == "vulkan" or architecture in host_architectures():
        return None
    return f"this CPU is {host_architectures()[0]}"
