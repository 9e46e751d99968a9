"""Compiling a bundle's MLIR with IREE."""

import contextlib
import hashlib
import tempfile
from importlib import metadata
from pathlib import Path

from edgellm.bundle.folder import Bundle, cache_folder
from edgellm.bundle.manifest import MLIR
from edgellm.devices.profiles import version_of
from edgellm.errors import EdgellmError, summary
from edgellm.progress import progress
from edgellm.runtime.iree.packages import package


def flags(architecture: str) -> list[str]:
    # Hoisting would keep a second, unpacked copy of the weights in memory.
    shared = ["--iree-opt-const-expr-hoisting=false", "--iree-opt-const-eval=false"]
    if architecture.startswith("sm_"):
        return [*shared, "--iree-hal-target-device=cuda", f"--iree-cuda-target={architecture}"]
    if architecture == "vulkan":
        return [*shared, "--iree-hal-target-device=vulkan", "--iree-vulkan-target=valhall4"]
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
    compiler = package("iree.compiler", f"Compiling for {architecture}")
    with progress(f"Compiling for {architecture}", 1, "module"):
        try:
            return compiler.compile_str(mlir, extra_args=flags(architecture))
        except compiler.CompilerToolError as error:
            causes = (line for line in str(error).splitlines() if "error: " in line)
            cause = next(causes, str(error)).partition("error: ")[2] or str(error)
            raise EdgellmError(
                f"IREE cannot compile this model for {architecture}: "
                f"{summary(Exception(cause))}. Export it to ONNX."
            ) from error


def compiled_here(bundle: Bundle, architecture: str, version: str) -> bytes:
    """For a bundle whose own module suits another machine or another IREE. It is compiled once."""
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
