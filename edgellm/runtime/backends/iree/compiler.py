"""Compiling a bundle's MLIR with IREE."""

import contextlib
import hashlib
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from edgellm.bundle.folder import Bundle, cache_folder
from edgellm.bundle.manifest import MLIR
from edgellm.devices.profiles import version_of
from edgellm.errors import EdgellmError
from edgellm.progress import progress
from edgellm.runtime.backends.iree.packages import package

# What nearly any GPU has. IREE's named GPUs assume a width of subgroup, and give wrong sums at
# another; its baseline lacks narrow storage, and gives wrong float16 values.
_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "portable", features = "spirv:v1.3,'
    'cap:Shader", wgp = <compute = fp32|fp16|int32|int16|int8, storage = b32|b16|b8, subgroup = '
    "none, subgroup_size_choices = [64], max_workgroup_sizes = [128, 128, 64], "
    "max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384, "
    "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)


def flags(architecture: str) -> list[str]:
    # Hoisting would keep a second, unpacked copy of the weights in memory.
    shared = ["--iree-opt-const-expr-hoisting=false", "--iree-opt-const-eval=false"]
    if architecture.startswith("sm_"):
        return [*shared, "--iree-hal-target-device=cuda", f"--iree-cuda-target={architecture}"]
    if architecture == "vulkan":
        return [*shared, f"--iree-hal-target-device={_VULKAN}", "--iree-input-demote-i64-to-i32"]
    machine, cpu = ("aarch64", "generic") if architecture == "aarch64" else ("x86_64", architecture)
    return [
        *shared,
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={machine}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={cpu}",
        "--iree-llvmcpu-debug-symbols=false",
    ]


def compiler_version() -> tuple[int, int]:
    return version_of(metadata.version("iree-base-compiler"))


def compile_module(mlir: bytes, architecture: str) -> bytes:
    tools = package("iree.compiler.tools.binaries", f"Compiling for {architecture}")
    command = [tools.find_tool("iree-compile"), "-", *flags(architecture)]
    with progress(f"Compiling for {architecture}", 1, "module"):
        done = subprocess.run(command, input=mlir, capture_output=True)
    if done.returncode:
        report = done.stderr.decode(errors="replace").split("error: ", 1)[-1].partition("\n")[0]
        raise EdgellmError(
            f"IREE cannot compile this model for {architecture}: "
            f"{report[:200] or f'it ended with {done.returncode}'}. Export it to ONNX."
        )
    return done.stdout


def compiled_here(bundle: Bundle, architecture: str, version: str) -> bytes:
    """For a bundle whose stored module suits another machine or IREE version. Compiled once."""
    identity = (bundle.manifest.files[MLIR].sha256, flags(architecture), version)
    cached = cache_folder() / "modules" / hashlib.sha256(repr(identity).encode()).hexdigest()
    if cached.exists():
        return cached.read_bytes()
    module = compile_module(bundle.read(MLIR) or b"", architecture)
    with contextlib.suppress(OSError):  # a read-only home only costs time
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            file.write(module)
        Path(file.name).replace(cached)
    return module
