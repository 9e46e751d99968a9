"""The CPU, and how near a bundle comes to its limits."""

import ctypes
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import edgellm
from edgellm.bundle.folder import open_bundle
from edgellm.devices.host import read_bandwidth
from edgellm.exporters.residency import residency
from edgellm.models.reference.model_stats import ModelStats, model_stats
from edgellm.quant.sources import read_bundle
from edgellm.runtime.backends import libraries
from edgellm.system import read_text

_PEAK_ROUNDS = 20_000_000  # a few hundredths of a second


def kernel_set(bundle: Path) -> str | None:
    return edgellm.load(bundle).engine.kernels


def describe_machine(kernels: str | None) -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", read_text(Path("/proc/cpuinfo")), re.MULTILINE))
    name = cpu.get("model name", platform.machine())
    # A virtual machine may give only the brand as the name.
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    return f"CPU: {name}. Kernel set: {kernels or 'none'}."


def _multiply_adds(stats: ModelStats, tokens: int) -> int:
    """In a prompt's weight matmuls. What prefill skips, such as the head, runs for one token."""
    return sum(p.read * (tokens if p.in_prefill else 1) for p in stats.matmuls)


def _peak_multiply_adds(kernels: str, threads: int) -> float:
    """The 8-bit multiply-adds a second of that set on registers alone, at the best of five runs."""
    library = libraries.cpu_library()
    assert library
    run = library.edgellm_multiply_at_peak
    run.argtypes = [ctypes.c_size_t, ctypes.c_int64]
    run.restype = ctypes.c_int64
    index = libraries.kernel_sets().index(kernels)
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = time.perf_counter()
            done = sum(pool.map(run, [index] * threads, [_PEAK_ROUNDS] * threads))
            rates.append(done / (time.perf_counter() - started))
    return max(rates)


class Limits:
    """Both move from minute to minute on a shared machine, so each round measures them."""

    def __init__(self, bundle: Path, threads: int) -> None:
        self._bundle, self._threads, self.kernels = open_bundle(bundle), threads, kernel_set(bundle)
        self._bandwidths, self._peaks = list[float](), list[float]()

    def measure(self) -> None:
        self._bandwidths.append(read_bandwidth(self._threads, 1 << 30))
        if self.kernels:
            self._peaks.append(_peak_multiply_adds(self.kernels, self._threads))

    def print_shares(self, decode: float, prefill: dict[int, float]) -> None:
        """Rates are in tokens/s, and those of prefill are by the prompt's length."""
        model = read_bundle(self._bundle).model
        stats = model_stats(model, model.state_specs("float32"))
        bandwidth = median(self._bandwidths)
        limit = bandwidth / residency(model, stats, self._bundle.manifest.tensors).per_token
        print(
            f"\nMemory reads at {bandwidth / 1e9:.1f} GB/s. To read our weights for each token "
            f"allows {limit:.0f} tokens/s, and decode reaches {decode / limit:.0%}."
        )
        if not self._peaks:
            return
        peak = median(self._peaks)
        shares = ", ".join(
            f"{_multiply_adds(stats, tokens) * rate / tokens / peak:.0%} at {tokens:,} tokens"
            for tokens, rate in prefill.items()
        )
        print(
            f"The CPU peaks at {peak / 1e9:,.0f} G 8-bit multiply-adds a second. "
            f"Counting only its weight matmuls, prefill reaches {shares}."
        )
