import os
import shutil
import signal

import numpy as np
import pytest

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.manifest import WEIGHTS
from edgellm.errors import RunFailed
from edgellm.runtime.model import Model
from tests.support import run_python

IDS = [1, 2, 3]


def overwrite(path):
    """In place, with the same size, as `cp` of a fine-tune does."""
    path.write_bytes(bytes(path.stat().st_size))


def overwrite_keeping_the_time(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change", [overwrite, overwrite_keeping_the_time, lambda path: path.write_bytes(b"")]
)
def test_overwritten_weights_fail_every_later_call(change, own_bundle):
    model = edgellm.load(own_bundle)
    change(own_bundle / WEIGHTS)
    for _ in range(2):
        with pytest.raises(RunFailed, match="was overwritten while the model was loaded"):
            "".join(model.generate("a", max_tokens=2))


def test_an_encoder_notices_too(bundle, tmp_path):
    model = edgellm.load(shutil.copytree(bundle("bert"), tmp_path / "own"))
    overwrite(tmp_path / "own" / WEIGHTS)
    with pytest.raises(RunFailed, match="was overwritten"):
        model.embed(["a"])


def test_moving_deleting_and_changing_modes_are_harmless(own_bundle, bundle, tmp_path):
    model = edgellm.load(own_bundle)
    expected = model.start().feed(IDS)
    for change in (
        lambda: (own_bundle / WEIGHTS).chmod(0o444),
        lambda: (tmp_path / "link").hardlink_to(own_bundle / WEIGHTS),
        lambda: overwrite(own_bundle / "model.onnx"),
        lambda: overwrite(own_bundle / "tokenizer.json"),
        lambda: shutil.rmtree(own_bundle),
        lambda: shutil.copytree(bundle(precision="int4"), own_bundle),
    ):
        change()
        np.testing.assert_array_equal(model.start().feed(IDS), expected)


@pytest.mark.parametrize("name", [WEIGHTS, "model.onnx", "tokenizer.json"])
def test_a_change_between_verifying_and_loading_is_refused(name, own_bundle):
    opened = open_bundle(own_bundle)
    overwrite(own_bundle / name)
    with pytest.raises(EdgellmError, match=f"{name} has changed since the bundle was opened"):
        Model(opened)


CUT_DURING_A_STEP = """
import os, sys, edgellm
from edgellm.runtime import engine
model, inputs = edgellm.load(sys.argv[1], threads=2), engine.StepInputs.__call__

def cut(*given):
    os.truncate(sys.argv[1] + "/weights.bin", 0)
    return inputs(*given)

engine.StepInputs.__call__ = cut
try:
    model.start().feed([1, 2, 3])
except edgellm.EdgellmError as error:
    print(error)
"""


def test_weights_cut_short_during_a_step_give_an_error_and_no_crash(own_bundle):
    assert "was overwritten" in run_python(CUT_DURING_A_STEP, own_bundle).stdout


OTHER_FILE = """
import mmap, sys, edgellm
model = edgellm.load(sys.argv[1])
with open(sys.argv[2], "w+b") as file:
    file.truncate(1 << 16)
    mapped = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapped[5000]
"""


def test_a_bus_error_in_another_file_still_ends_the_process(bundle, tmp_path):
    ended = run_python(OTHER_FILE, bundle(), tmp_path / "other", check=False)
    assert ended.returncode == -signal.SIGBUS
