"""JetPack 6's stack under qemu: aarch64, Python 3.10, NumPy 1.26 and ONNX Runtime 1.23."""

import json
import shutil
import subprocess

import numpy as np

import edgellm
from tests.kernels.foreign import arm_library, qemu
from tests.support import ROOT, bundle_logits, error_of, token_ids, tool

ON_BOARD = """
import json, platform, sys, numpy, onnxruntime, edgellm
assert (platform.machine(), sys.version_info[:2]) == ("aarch64", (3, 10))
assert (onnxruntime.__version__, numpy.__version__) == ("1.23.2", "1.26.4")
for folder, ids, output in json.loads(sys.argv[1]):
    model = edgellm.load(folder, "cpu", threads=1)
    assert model.engine.native
    sequence, parts = model.start(), [ids[:-13], ids[-13:-3], *([token] for token in ids[-3:])]
    numpy.save(output, numpy.concatenate([sequence.feed(p, all_logits=True) for p in parts]))
from edgellm.cli import main
main(["run", folder, "Hello", "--max-tokens=3", "--provider=cpu"], standalone_mode=False)
assert not {"torch", "transformers", "onnx"} & set(sys.modules)
"""
# With how far each may be from this machine's result: a quantized activation can tip either way.
ROWS = [
    ("gemma4-e2b", "int4", "cuda", 0.02),
    ("gemma4-e2b", "fp32", "cuda", 1e-4),
    ("mamba", "int8", "cuda", 0.02),
    ("gemma4-e2b", "int8", None, 0.005),
    ("jamba", "fp32", None, 1e-4),
    ("llama-gqa-tied", "int4", "cuda", 0.02),
]


def test_bundles_from_a_newer_machine_run_without_torch(bundle, tmp_path):
    python, packages = tool("arm-python") / "bin/python3.10", tool("arm-packages")
    site = shutil.copytree(ROOT / "edgellm", tmp_path / "edgellm")
    shutil.copy(arm_library(), site)
    jobs = [
        (str(bundle(*row[:3])), token_ids(290 if row[1] == "fp32" else 40), f"{tmp_path}/{i}.npy")
        for i, row in enumerate(ROWS)
    ]
    done = subprocess.run(
        [*qemu(), python, "-c", ON_BOARD, json.dumps(jobs)],
        env={"PYTHONPATH": f"{tmp_path}:{packages}", "EDGELLM_CACHE": str(tmp_path), "PATH": ""},
        executable=shutil.which(qemu()[0]),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for row, (folder, ids, output) in zip(ROWS, jobs, strict=True):
        assert (
            error_of(np.load(output), bundle_logits(edgellm.load(folder, "cpu"), ids)) < row[3]
        ), row
