"""The kernel tests once more, under AddressSanitizer, on a build that allows no warning."""

import os
import subprocess

import pytest

from tests.kernels.foreign import made
from tests.support import ROOT, needs, run_python

# Two halves of about equal length, so that two workers can share them.
SUITES = [("ops", "guards"), ("experts", "scans", "sparse", "invariance")]


@pytest.mark.large
@pytest.mark.parametrize("suites", SUITES, ids="-".join)
def test_kernels_stay_in_bounds(suites):
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    needs(all(map(os.path.isabs, runtimes)), "GCC's AddressSanitizer")
    native = "not (fallbacks or neon or i8mm or cuda or must_agree)"
    done = run_python(
        "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))",
        *("-qsx", "-p", "no:cacheprovider", "-k", native),
        *(ROOT / "tests" / "kernels" / f"test_{name}.py" for name in suites),
        check=False,
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
        SANITIZED_KERNELS=str(made("sanitized/libedgellm_kernels.so")),
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
