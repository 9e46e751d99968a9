"""The GPUs that Linux lists, whether or not their libraries are installed."""

import re
from pathlib import Path

from edgellm.system import read_text

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
# Kernel drivers of GPUs that have Vulkan. A server's console and a VM's display have none.
_VULKAN_DRIVERS = {"amdgpu", "asahi", "i915", "msm", "nouveau", "nvidia", "panthor", "v3d", "xe"}


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        is_display = read_text(device / "class").startswith(_DISPLAY_CLASS)
        if read_text(device / "vendor") != _NVIDIA_VENDOR or not is_display:
            continue
        driver = _driver(device)
        # A container lists its host's GPUs, and has the device files only of those it was given.
        withheld = driver == "nvidia" and not (root / "dev/nvidiactl").exists()
        if not withheld and driver != "vfio-pci":  # which keeps a GPU for a virtual machine
            return True
    return False


def has_vulkan_gpu(root: Path = Path("/")) -> bool:
    nodes = root.glob("dev/dri/renderD*")
    drivers = {_driver(root / "sys/class/drm" / node.name / "device") for node in nodes}
    return bool(drivers & _VULKAN_DRIVERS)


def _driver(device: Path) -> str | None:
    found = re.search(r"^DRIVER=(.*)", read_text(device / "uevent"), re.MULTILINE)
    return found[1] if found else None
