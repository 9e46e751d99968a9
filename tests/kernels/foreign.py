"""Kernels that this process cannot load: NEON under qemu, and CUDA on a GPU or emulated."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
from filelock import FileLock

from edgellm.runtime.libraries import kernel_library
from tests.support import ROOT, needs

HERE, KERNELS, BUILT = Path(__file__).parent, ROOT / "kernels", ROOT / "build" / "foreign"
# A Raspberry Pi 5's core: like an Orin's, it has dot products and nothing newer.
QEMU = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"]
ARM_COMPILER = "aarch64-linux-gnu-g++"


class Refused(Exception):
    pass


def built(name, *commands):
    """Runs the commands, unless their result is newer than every source."""
    BUILT.mkdir(parents=True, exist_ok=True)
    result, sources = BUILT / name, [*KERNELS.rglob("*.*"), *(ROOT / "tests").rglob("*.[ch]*")]
    with FileLock(BUILT / f"{result.name}.lock"):
        if not result.exists() or result.stat().st_mtime < max(s.stat().st_mtime for s in sources):
            for command in commands:
                subprocess.run(command, check=True, cwd=BUILT)
            result.touch()
    return result


def neon_library():
    needs(shutil.which(ARM_COMPILER) and shutil.which(QEMU[0]), "qemu and an aarch64 compiler")
    cmake = Path(sys.executable).with_name("cmake")
    options = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "BUILD_TYPE=Release"]
    options = [f"-DCMAKE_{option}" for option in (*options, f"CXX_COMPILER={ARM_COMPILER}")]
    return built(
        "arm/libedgellm_kernels.so",
        [cmake, "-S", KERNELS, "-B", "arm", "-DEDGELLM_CUDA=OFF", "-DEDGELLM_WERROR=ON", *options],
        [cmake, "--build", "arm"],
    )


def emulated_cuda_library():
    shared = [*KERNELS.glob("ort/*.cc"), KERNELS / "ops/operands.cc", KERNELS / "ops/signatures.cc"]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-attributes"]
    sources = ["-xc++", *shared, *KERNELS.glob("cuda/*.c[cu]")]
    includes = [f"-I{KERNELS}", f"-I{HERE / 'emulated_cuda'}"]
    return built("emulated.so", ["c++", *flags, *includes, *sources, "-o", "emulated.so"])


def _runner(name, *compiler):
    source = HERE / "node_runner.cc"
    return built(name, [*compiler, "-std=c++17", f"-I{KERNELS}", source, "-ldl", "-o", name])


@functools.cache
def _process(form):
    if form == "neon":
        library = neon_library()
        command = [*QEMU, _runner("arm-runner", ARM_COMPILER), library]
    elif os.environ.get("EDGELLM_TEST_GPU"):
        command = [_runner("gpu-runner", "nvcc", "-DON_GPU"), kernel_library("cuda")]
    else:
        command = [_runner("runner", "c++"), emulated_cuda_library()]
    environment = os.environ | {"EDGELLM_KERNELS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def run_node(form, name, attributes, inputs):
    process = _process(form)
    settings = " ".join(f"{key} {value}" for key, value in attributes.items())
    process.stdin.write(f"{name} {len(attributes)} {len(inputs)} {settings}\n".encode())
    for array in inputs:
        header = (
            [0, 0] if array is None else [int(ir.tensor(array).dtype), array.ndim, *array.shape]
        )
        process.stdin.write(" ".join(map(str, header)).encode() + b"\n")
        process.stdin.write(b"" if array is None else array.tobytes())
    process.stdin.flush()

    status, _, rest = process.stdout.readline().decode().partition(" ")
    if status == "error":
        raise Refused(rest)
    assert status == "ok", f"the runner ended with {process.wait()}"
    outputs = []
    for _ in range(int(rest)):
        dtype, _, *shape = map(int, process.stdout.readline().split())
        outputs.append(np.empty(shape, ir.DataType(dtype).numpy()))
        process.stdout.readinto(outputs[-1].data.cast("B"))
    return outputs
