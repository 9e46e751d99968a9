"""Running real kernels on one provider. As a program, so that a crash is only a finding.

probe.onnx is an INT4 matmul and then our convolution. tests/devices/test_doctor.py builds it.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import cast

import numpy as np

from edgellm.bundle.manifest import Provider
from edgellm.errors import EdgellmError, summary
from edgellm.runtime.backends.libraries import kernel_library
from edgellm.runtime.backends.onnx.session import session_options
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS, Unavailable

GRAPH = Path(__file__).with_suffix(".onnx")
TOKENS, SIZE = 40, 32
UNAVAILABLE = 3  # the exit status when a provider cannot start


def probe(provider: Provider) -> str:
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(SIZE, SIZE), dtype=np.uint8)
    x, taps = (rng.standard_normal((rows, SIZE), np.float32) for rows in (TOKENS, 2))
    inputs = {
        "x": x,
        "codes": (codes[:, 0::2] | codes[:, 1::2] << 4)[:, None],
        "scales": np.ones((SIZE, 1), np.float32),
        "state": np.zeros((1, 1, SIZE), np.float32),
        "slots": np.zeros(TOKENS, np.int64),
        "positions": np.arange(TOKENS, dtype=np.int64),
        "taps": taps,
    }
    runner = EXECUTION_PROVIDERS[provider]
    runner.check()
    try:
        options = session_options(["CausalConv_0"], kernel_library(provider), threads=1)
        y = runner.open_session(str(GRAPH), options).run(None, inputs)[0]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise runner.failure("run a test graph", error) from error
    projected = x @ (codes - 8.0).T
    expected = projected * taps[1] + np.pad(projected[:-1], ((1, 0), (0, 0))) * taps[0]
    if not np.allclose(y, expected, atol=1e-2, rtol=1e-3):
        raise EdgellmError("It ran, and gave wrong numbers. Update the driver, or use the CPU.")
    return "A test graph ran, and gave the right numbers."


def probe_iree(drivers: list[str]) -> str:
    """Only opens devices, since running a module would need the compiler."""
    try:
        iree = import_module("iree.runtime")
    except ImportError as error:
        raise EdgellmError(
            f"It cannot be imported: {summary(error)}. Reinstall iree-base-runtime."
        ) from error
    for driver in drivers:
        try:
            iree.get_device(driver)
        except (RuntimeError, ValueError, IndexError) as error:
            raise EdgellmError(
                f"It cannot open a {driver} device: {summary(error)}. Install or update the driver."
            ) from error
    return f"It opened a device on each of its drivers in use: {', '.join(drivers)}."


if __name__ == "__main__":
    subject, *drivers = sys.argv[1:]
    try:
        print(probe_iree(drivers) if subject == "IREE" else probe(cast(Provider, subject)))
    except EdgellmError as error:
        print(error)
        sys.exit(UNAVAILABLE if isinstance(error, Unavailable) else 1)
