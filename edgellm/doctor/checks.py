"""The checks of `edgellm doctor`."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from edgellm import system
from edgellm.bundle.manifest import Provider
from edgellm.devices import gpus, host
from edgellm.devices.detection import Machine, detect
from edgellm.devices.profiles import PROVIDER_TRAITS, version_of
from edgellm.doctor.probe import UNAVAILABLE
from edgellm.errors import EdgellmError
from edgellm.runtime.backends.libraries import kernel_set, kernel_sets, onnxruntime, wheel_conflict

_PROBE_SECONDS = 120  # a driver may first have to compile the kernels
_REINSTALL = "then reinstall edgellm from its source folder."


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "absent", "fault"]  # what is absent is not needed here
    detail: str


def examine(root: Path = Path("/")) -> list[Finding]:
    machine, has_iree = detect(root), bool(find_spec("iree") and find_spec("iree.runtime"))
    runtime = _onnxruntime(needed=not has_iree)
    findings = [_machine(machine), runtime]
    if conflict := wheel_conflict():
        findings.append(Finding("Wheels", "fault", conflict))
    has_cuda_gpu = _has_cuda_gpu(machine, root)
    if runtime.status == "ok":
        findings += [_probed("cpu"), _kernels("cpu", "Install g++,")]
        if has_cuda_gpu:
            findings += [_probed("cuda"), _kernels("cuda", "For experts and scans, install nvcc,")]
        else:
            findings.append(Finding("cuda", "absent", "There is no NVIDIA GPU to use."))
        findings.append(_webgpu(has_cuda_gpu or gpus.has_vulkan_gpu(root)))
    if not has_iree:
        return [*findings, Finding("IREE", "absent", "edgellm's `iree` extra adds it, for MLIR.")]
    # IREE is often installed for the CPU alone, so only the `webgpu` extra asks for Vulkan.
    uses_vulkan = any(f.subject == "webgpu" and f.status != "absent" for f in findings)
    drivers = ["local-task", *["cuda"] * has_cuda_gpu, *["vulkan"] * uses_vulkan]
    return [*findings, _probed("IREE", *drivers)]


def _has_cuda_gpu(machine: Machine, root: Path) -> bool:
    """Also one whose driver is missing or broken, but not one that the user has hidden."""
    if machine.gpu:
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in {"", "-1"}
    return not hidden and (machine.profile.traits.uses_nvidia_driver or gpus.has_nvidia_gpu(root))


def _webgpu(has_gpu: bool) -> Finding:
    if not find_spec("onnxruntime_ep_webgpu"):
        return Finding("webgpu", "absent", "edgellm's `webgpu` extra adds it.")
    # It is tried even with no GPU in sight, since it finds some that we do not list.
    return _probed("webgpu", needed=has_gpu or not system.IS_LINUX)


def _machine(machine: Machine) -> Finding:
    facts = [
        machine.board or f"{platform.system()} on {platform.machine()}",
        machine.jetson_linux and f"Jetson Linux {machine.jetson_linux}",
        machine.gpu,
        f"{host.default_threads()} cores",
        f"{host.available_memory() / 1e9:.1f} GB free",
        f"Python {platform.python_version()}",
    ]
    listed = ", ".join(str(fact) for fact in facts if fact)
    return Finding("Machine", "ok", f"{listed}. Its profile is {machine.profile.name}.")


def _onnxruntime(needed: bool) -> Finding:
    if not needed and not find_spec("onnxruntime"):
        return Finding("ONNX Runtime", "absent", "edgellm's `cpu` extra adds it, for ONNX bundles.")
    try:
        version = onnxruntime().__version__
    except EdgellmError as error:
        return Finding("ONNX Runtime", "fault", str(error))
    if version_of(version) < (oldest := PROVIDER_TRAITS["cpu"].oldest_onnxruntime):
        repair = "Upgrade it; on a Jetson, that takes JetPack 6.1 or later."
        detail = f"{version} is installed, and bundles need {oldest[0]}.{oldest[1]}. {repair}"
        return Finding("ONNX Runtime", "fault", detail)
    return Finding("ONNX Runtime", "ok", version)


def _kernels(provider: Provider, install: str) -> Finding:
    subject = f"{provider} kernels"
    try:
        name = kernel_set(provider)
    except EdgellmError as error:
        return Finding(subject, "fault", str(error))
    if name:
        others = ", ".join(other for other in kernel_sets() if other != name and provider == "cpu")
        choices = f" EDGELLM_KERNELS can also name {others}." if others else ""
        return Finding(subject, "ok", f"The {name} kernels were in that run.{choices}")
    detail = f"They are not built, or are turned off, so bundles run slowly. {install} {_REINSTALL}"
    return Finding(subject, "absent", detail)


def _probed(subject: str, *drivers: str, needed: bool = True) -> Finding:
    command = [sys.executable, "-m", "edgellm.doctor.probe", subject, *drivers]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(subject, "fault", "The test hung. Update or restart the driver.")
    detail = done.stdout.strip()
    if done.returncode == 0:
        return Finding(subject, "ok", detail)
    if done.returncode == UNAVAILABLE and not needed:
        return Finding(subject, "absent", "There is no GPU to use.")
    package = "iree-base-runtime" if drivers else "ONNX Runtime"
    crash = f"The test crashed with status {done.returncode}. Reinstall {package}."
    return Finding(subject, "fault", detail or crash)
