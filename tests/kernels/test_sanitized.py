"""The kernel tests once more, under AddressSanitizer, on a build that allows no warning."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, needs, run_python

SUITES = ("ops", "experts", "scans", "sparse", "guards", "invariance")


@pytest.mark.large
def test_kernels_stay_in_bounds(tmp_path):
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    needs(all(map(os.path.isabs, runtimes)), "GCC's AddressSanitizer")
    cmake = Path(sys.executable).with_name("cmake")
    options = ["-DEDGELLM_SANITIZE=ON", "-DEDGELLM_WERROR=ON", "-DEDGELLM_CUDA=OFF"]
    subprocess.run([cmake, "-S", ROOT / "kernels", "-B", tmp_path, *options], check=True)
    subprocess.run([cmake, "--build", tmp_path, "--parallel", "2"], check=True)

    done = run_python(
        "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))",
        *(
            "-qsx",
            "-p",
            "no:cacheprovider",
            "-k",
            "not (functions or neon or i8mm or cuda or must_agree)",
        ),
        *(ROOT / "tests" / "kernels" / f"test_{name}.py" for name in SUITES),
        check=False,
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
        SANITIZED_KERNELS=str(tmp_path / "libedgellm_kernels.so"),
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
