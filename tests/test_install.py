"""Installing with the base dependencies alone, on a machine without a compiler."""

import subprocess
import sys
import zipfile
from importlib import metadata

import numpy as np

import edgellm
from tests.support import ROOT, assert_matches, run_python

RUN = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
sys.path.insert(0, sys.argv[1])
import edgellm, numpy
assert edgellm.__file__.startswith(sys.argv[1])
model = edgellm.load(sys.argv[2])
assert not model.engine.native
numpy.save(sys.argv[3], model.start().feed([5, 6, 7]))
"""


def test_install_without_a_compiler_runs_bundles_on_their_fallbacks(bundle, tmp_path):
    command = ["pip", "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, ROOT]
    missing = "-Ccmake.define.CMAKE_CXX_COMPILER=NOTFOUND"
    subprocess.run([sys.executable, "-m", *command, missing], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        data = (
            p
            for p in (ROOT / "edgellm").rglob("*")
            if p.suffix in {".txt", ".jsonl", ".jinja", ".json", ".onnx"}
        )
        assert {str(path.relative_to(ROOT)) for path in data} < set(wheel.namelist())
        assert not [name for name in wheel.namelist() if name.endswith(".so")]
        wheel.extractall(tmp_path / "site")

    run_python(RUN, tmp_path / "site", bundle(), tmp_path / "logits.npy")
    assert_matches(np.load(tmp_path / "logits.npy"), edgellm.load(bundle()).start().feed([5, 6, 7]))


def test_the_base_install_requires_neither_torch_nor_an_onnxruntime_wheel():
    base = [line for line in metadata.requires("edgellm") if "extra ==" not in line]
    assert base
    assert not [line for line in base if line.startswith(("onnx", "torch", "transformers"))]
