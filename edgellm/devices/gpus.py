"""The GPUs that Linux lists, whether or not their libraries are installed."""

import re
from pathlib import Path

from edgellm.devices.host import system_file

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# Kernel drivers of GPUs that have Vulkan. A server's console and a VM's display have none.
_VULKAN_DRIVERS = {"amdgpu", "asahi", "i915", "msm", "nouveau", "nvidia", "panthor", "v3d", "xe"}


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind = system_file(device / "vendor"), system_file(device / "class")
        if vendor != _NVIDIA_VENDOR or not kind.startswith(_DISPLAY_CLASS):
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
    found = re.search(r"^DRIVER=(.*)", system_file(device / "uevent"), re.MULTILINE)
    return found[1] if found else None
