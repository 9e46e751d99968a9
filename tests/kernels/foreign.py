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

HERE, KERNELS, BUILT = Path(__file__).parent, ROOT / "kernels", ROOT / "build" / "foreign"
# A Raspberry Pi 5's core is like an Orin's: it has dot products and nothing newer.
ARM_CPUS = {"neon": "cortex-a76", "i8mm": "max"}
ARM_COMPILER = "aarch64-linux-gnu-g++"
_FAILED = {}


def qemu(form="neon"):
    return ["qemu-aarch64", "-cpu", ARM_CPUS[form], "-L", "/usr/aarch64-linux-gnu"]


class Refused(Exception):
    pass


def built(name, *commands):
    """Runs the commands, unless their result is newer than every source."""
    BUILT.mkdir(parents=True, exist_ok=True)
    result, sources = BUILT / name, [*KERNELS.rglob("*.*"), *(ROOT / "tests").rglob("*.[ch]*")]
    with FileLock(BUILT / f"{result.name}.lock"):
        if not result.exists() or result.stat().st_mtime < max(s.stat().st_mtime for s in sources):
            if name in _FAILED:  # or each example of each test would compile it again
                raise _FAILED[name]
            try:
                for command in commands:
                    subprocess.run(command, check=True, cwd=BUILT)
            except subprocess.CalledProcessError as error:
                _FAILED[name] = error
                raise
            result.touch()
    return result


def arm_library():
    needs(shutil.which(ARM_COMPILER) and shutil.which(qemu()[0]), "qemu and an aarch64 compiler")
    cmake = Path(sys.executable).with_name("cmake")
    options = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "BUILD_TYPE=Release"]
    options = [f"-DCMAKE_{option}" for option in (*options, f"CXX_COMPILER={ARM_COMPILER}")]
    return built(
        "arm/libedgellm_kernels.so",
        [cmake, "-S", KERNELS, "-B", "arm", "-DEDGELLM_CUDA=OFF", "-DEDGELLM_WERROR=ON", *options],
        [cmake, "--build", "arm", "--parallel", "2"],
    )


def _emulated_library(name, sources, *more_flags):
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-attributes"]
    flags += [f"-I{KERNELS}", f"-I{HERE / name}", *more_flags]
    sources = ["-xc++", *KERNELS.glob("ort/*.cc"), *sources]
    return built(f"{name}.so", ["c++", *flags, *sources, "-o", f"{name}.so"])


def emulated_cuda_library():
    shared = [KERNELS / "ops/operands.cc", KERNELS / "ops/signatures.cc"]
    return _emulated_library("emulated_cuda", [*shared, *KERNELS.glob("cuda/*.c[cu]")])


def emulated_x86_library():
    needs("avx2" in kernel_sets(), "a CPU with AVX2")
    sources = [s for folder in ("ops", "cpu", "cpu/x86") for s in KERNELS.glob(f"{folder}/*.cc")]
    macros = [f"-DEDGELLM_{name}" for name in ("EMULATED", "AVX2", "AVXVNNI", "AVX512")]
    flags = ["-mavx2", "-mfma", "-mf16c", "-ffp-contract=off", "-Wno-psabi"]
    return _emulated_library("emulated_x86", sources, *macros, *flags)


def _runner(name, *compiler):
    source = HERE / "node_runner.cc"
    return built(name, [*compiler, "-std=c++17", f"-I{KERNELS}", source, "-ldl", "-o", name])


@functools.cache
def _process(form):
    if form in ARM_CPUS:
        library = arm_library()
        command = [*qemu(form), _runner("arm-runner", ARM_COMPILER), library]
    elif form != "cuda":
        command = [_runner("runner", "c++"), emulated_x86_library()]
    elif os.environ.get("EDGELLM_TEST_GPU"):
        command = [_runner("gpu-runner", "nvcc", "-DON_GPU"), kernel_library("cuda")]
    else:
        command = [_runner("runner", "c++"), emulated_cuda_library()]
    environment = os.environ | {"EDGELLM_KERNELS": form}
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
