"""Running ONNX Runtime's real CUDA provider on a GPU that does no arithmetic: see idle_cuda.cc."""

import functools
import re
import subprocess
from pathlib import Path

from tests.kernels.foreign import BUILT, built
from tests.support import tool

VERSIONS = ["1.23.2", "1.32.0"]  # for JetPack 6, and the newest
_NVIDIA = r"_*cu[a-zA-Z]\w+"


def wheel(version):
    return tool(f"onnxruntime-gpu-{version}")


def _provider(version):
    return wheel(version) / "onnxruntime/capi/libonnxruntime_providers_cuda.so"


@functools.cache
def _library(version):
    provider = _provider(version)
    source, name = Path(__file__).with_suffix(".cc"), f"idle-{version}.so"
    symbols = subprocess.check_output(["nm", "-Du", provider], text=True)
    empty = set(re.findall(rf"U ({_NVIDIA})", symbols))
    # Newer versions look these up by name.
    empty |= {
        found.decode() for found in re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read_bytes())
    }
    empty -= set(re.findall(rf"({_NVIDIA})\(", source.read_text()))
    bodies = "".join(f'extern "C" long {symbol}() {{ return 0; }}\n' for symbol in sorted(empty))
    write = ["sh", "-c", 'printf %s "$0" > "$1"', bodies, f"{name}.cc"]
    return built(name, write, ["c++", "-shared", "-fPIC", source, f"{name}.cc", "-o", name])


def environment(version, without=None):
    """For a new process. `without` starts the names of libraries to leave out."""
    library, provider = _library(version), _provider(version)
    folder = BUILT / f"idle-{version}-without-{without}"
    folder.mkdir(exist_ok=True)
    needed = re.findall(
        r"\[(libcu.*)\]", subprocess.check_output(["readelf", "-d", provider], text=True)
    )
    for soname in {*needed, "libcuda.so.1", "libcudnn.so.9"}:
        if not (without and soname.startswith(without)):
            subprocess.run(["ln", "-sfn", library, folder / soname], check=True)
    return {"PYTHONPATH": str(wheel(version)), "LD_LIBRARY_PATH": str(folder)}
