"""Kernels that this process cannot load: Arm's under qemu, x86 sets that this CPU lacks in
emulation, and CUDA on a GPU or emulated.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
from filelock import FileLock

from edgellm.runtime.backends.libraries import kernel_library, kernel_sets
from tests.support import ROOT, needs

BUILT = ROOT / "build" / "foreign"
# A Raspberry Pi 5's core is like an Orin's: it has dot products and nothing newer.
ARM_CPUS = {"neon": "cortex-a76", "i8mm": "max"}
ARM_COMPILER = "aarch64-linux-gnu-g++"


def qemu(form="neon"):
    return ["qemu-aarch64", "-cpu", ARM_CPUS[form], "-L", "/usr/aarch64-linux-gnu"]


class Refused(Exception):
    pass


@functools.cache
def made(name):
    """A target of foreign.mk. `make test` has built it already; a bare pytest builds it here."""
    BUILT.mkdir(parents=True, exist_ok=True)
    cmake = f"CMAKE={Path(sys.executable).with_name('cmake')}"
    with FileLock(BUILT / "make.lock"):
        command = ["make", "-s", "-f", "tests/kernels/foreign.mk", cmake, f"build/foreign/{name}"]
        subprocess.run(command, check=True, cwd=ROOT)
    return BUILT / name


def built(name, *commands):
    """Runs the commands, unless their result is newer than the tests' C++ sources."""
    BUILT.mkdir(parents=True, exist_ok=True)
    result = BUILT / name
    newest = max(source.stat().st_mtime for source in (ROOT / "tests").rglob("*.[ch]*"))
    with FileLock(BUILT / f"{name}.lock"):
        if not result.exists() or result.stat().st_mtime < newest:
            for command in commands:
                subprocess.run(command, check=True, cwd=BUILT)
    return result


def arm_library():
    needs(shutil.which(ARM_COMPILER) and shutil.which(qemu()[0]), "qemu and an aarch64 compiler")
    return made("arm/libedgellm_kernels.so")


def emulated_cuda_library():
    return made("emulated_cuda.so")


@functools.cache
def runner_for(form):
    if form in ARM_CPUS:
        library = arm_library()
        command = [*qemu(form), made("arm-runner"), library]
    elif form != "cuda":
        needs("avx2" in kernel_sets(), "a CPU with AVX2")
        command = [made("runner"), made("emulated_x86.so")]
    elif os.environ.get("EDGELLM_TEST_GPU"):
        command = [made("gpu-runner"), kernel_library("cuda")]
    else:
        command = [made("runner"), emulated_cuda_library()]
    environment = os.environ | {"EDGELLM_KERNELS": form}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def run_node(form, name, attributes, inputs):
    process = runner_for(form)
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
