"""The checks of `edgellm doctor`."""

import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from edgellm.bundle.manifest import Provider
from edgellm.devices import host
from edgellm.devices.detection import Machine, detect
from edgellm.devices.profiles import built_in, version_of
from edgellm.errors import EdgellmError
from edgellm.runtime.libraries import kernel_set, kernel_sets, onnxruntime, wheel_conflict

_PROBE_SECONDS = 120  # a driver may first have to compile the kernels
_REINSTALL = "then reinstall edgellm from its source folder."


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "absent", "fault"]  # what is absent is not needed here
    detail: str


def examine() -> list[Finding]:
    machine = detect()
    findings = [_machine(machine), _onnxruntime()]
    if conflict := wheel_conflict():
        findings.append(Finding("Wheels", "fault", conflict))
    if findings[1].status == "fault":
        return findings
    findings += [_probed("cpu"), _kernels("cpu", "Install g++,")]
    if machine.gpu or machine.profile.provider == "cuda":
        findings += [_probed("cuda"), _kernels("cuda", "For experts and scans, install nvcc,")]
    else:
        findings.append(Finding("cuda", "absent", "No NVIDIA GPU answers."))
    if find_spec("onnxruntime_ep_webgpu"):
        findings.append(_probed("webgpu"))
    else:
        findings.append(Finding("webgpu", "absent", "edgellm's `webgpu` extra adds it."))
    return findings


def _machine(machine: Machine) -> Finding:
    gpu = machine.gpu
    facts = [
        machine.board or f"{platform.system()} on {platform.machine()}",
        machine.jetson_linux and f"Jetson Linux {machine.jetson_linux}",
        gpu and f"{gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})",
        f"{host.default_threads()} cores",
        f"{host.available_memory() / 1e9:.1f} GB free",
        f"Python {platform.python_version()}",
    ]
    listed = ", ".join(fact for fact in facts if fact)
    return Finding("Machine", "ok", f"{listed}. Its profile is {machine.profile.name}.")


def _onnxruntime() -> Finding:
    try:
        version = onnxruntime().__version__
    except EdgellmError as error:
        return Finding("ONNX Runtime", "fault", str(error))
    if version_of(version) < (oldest := built_in()["cpu"].oldest_onnxruntime):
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


def _probed(provider: Provider) -> Finding:
    command = [sys.executable, "-m", "edgellm.doctor.probe", provider]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(provider, "fault", "A test graph hung. Update or restart the driver.")
    if done.returncode == 0:
        return Finding(provider, "ok", "A test graph ran, and gave the right numbers.")
    crash = f"A test graph crashed with status {done.returncode}. Reinstall ONNX Runtime."
    return Finding(provider, "fault", done.stdout.strip() or crash)
