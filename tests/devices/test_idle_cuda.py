"""CUDA bundles in ONNX Runtime's real CUDA provider, on a GPU that does no arithmetic."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from edgellm.bundle.folder import open_bundle
from edgellm.bundle.state import RecurrentState, state_bytes
from edgellm.runtime.backends.libraries import kernel_library
from tests.cases import GPU_ROWS
from tests.devices.idle_cuda import VERSIONS, environment
from tests.kernels.foreign import emulated_cuda_library
from tests.kernels.single_op import node_model, run_op
from tests.kernels.test_guards import VALID
from tests.support import CLI, needs, run_python

every_version = pytest.mark.parametrize("version", VERSIONS)
DRY_RUN = """
import ctypes, json, sys, edgellm
from edgellm.runtime.backends.onnx import graph

def counts():
    names = "launches captures replays waits_in_capture bytes_to_host".split()
    return {n: ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), n).value for n in names}

def strictly(*arguments, make=graph.session_options):
    options = make(*arguments)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options

graph.kernel_library, graph.session_options = lambda _: sys.argv[1], strictly
found = {}
for folder in sys.argv[2:]:
    model = edgellm.load(folder, "cuda")
    model.start().feed([1, 2, 3, 4, 5])
    before, sequence = counts(), model.start()
    for token in range(5):
        sequence.feed([token])
    found[folder] = {name: count - before[name] for name, count in counts().items()}
    state = sequence._slots.locate(0)[0]
    found[folder]["places"] = sorted({value.device_name() for value in state.tensors.values()})
    if model.manifest.context > 300:
        sequence.feed([1] * 260), sequence.feed([2])
    found[folder]["captures_after_growth"] = counts()["captures"] - before["captures"]
print(json.dumps([found, counts()]))
"""


@every_version
def test_every_node_has_a_cuda_kernel_and_decode_is_one_cuda_graph(version, bundle):
    """The provider refuses a graph here if its own list of kernels lacks a node's op or types."""
    folders = [str(bundle(*row)) for row in GPU_ROWS if row[2] == "cuda"]
    # What was never computed might not be finite.
    variables = environment(version) | {"IDLE_ZEROS": "1"}
    done = run_python(DRY_RUN, emulated_cuda_library(), *folders, **variables)
    found, totals = json.loads(done.stdout)
    assert totals["waits_in_capture"] == 0
    for folder, counts in found.items():
        assert counts["places"] == ["cuda"]
        assert (counts["launches"], counts["captures"], counts["replays"]) == (0, 0, 5), folder
        assert counts["bytes_to_host"] == 5 * 300 * 4, "only the logits come back"
        assert counts["captures_after_growth"] <= 1


ROLLBACK = """
import ctypes, sys, edgellm
from edgellm.runtime.slots import Slots
slots = Slots(edgellm.load(sys.argv[1], "cuda").engine, 1)
slots.make_room(0, 0, 8)
downloaded = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "bytes_to_host")
before = downloaded.value
slots.checkpoint(0, 0), slots.roll_back(0)
print(downloaded.value - before)
"""


@every_version
def test_rollback_stays_on_the_gpu_where_onnxruntime_can_copy_there(version, bundle):
    folder = bundle("mamba", "int8", "cuda")
    done = run_python(ROLLBACK, folder, EDGELLM_KERNELS="0", IDLE_ZEROS="1", **environment(version))
    recurrent = [s for s in open_bundle(folder).manifest.state if isinstance(s, RecurrentState)]
    assert int(done.stdout) == (2 * state_bytes(recurrent, 1, 1) if version == "1.23.2" else 0)


WITH_ENCODERS = """
import sys, edgellm
for folder in sys.argv[1:]:
    model = edgellm.load(folder, "cuda")
    model.encode([1, 2, 3]) if model.manifest.encoding else model.start([4, 5]).feed([1, 2, 3])
"""


@every_version
def test_the_provider_takes_encoders_too(version, bundle):
    folders = [bundle(name, "int8", "cuda") for name in ("bert-masked", "deberta-3", "t5", "bart")]
    run_python(WITH_ENCODERS, *folders, IDLE_ZEROS="1", **environment(version))


ONE_NODE = """
import sys, numpy, edgellm.runtime.backends.onnx.session as session
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS
options = session.session_options(["ExpertsPacked_0"], sys.argv[1], 1)
inputs = dict(numpy.load(sys.argv[3]))
cuda = EXECUTION_PROVIDERS["cuda"]
numpy.save(sys.argv[4], cuda.open_session(sys.argv[2], options).run(None, inputs)[0])
"""


@every_version
def test_our_kernels_get_their_stream_and_scratch_from_the_provider(version, tmp_path):
    attributes, inputs = VALID["Experts"]
    inputs = inputs | {"norm": None}
    model, _, arrays = node_model("Experts", attributes, inputs)
    files = [tmp_path / name for name in ("node.onnx", "inputs.npz", "y.npy")]
    files[0].write_bytes(model)
    np.savez(files[1], **arrays)
    run_python(ONE_NODE, emulated_cuda_library(), *files, **environment(version))
    assert np.array_equal(np.load(files[2]), run_op("cuda", "Experts", attributes, **inputs))


WITHOUT_KERNELS = """
import sys, edgellm
model = edgellm.load(sys.argv[1], "cuda")
assert not model.engine.backend.cuda_graphs
model.start().feed([1, 2, 3])
"""


@every_version
def test_without_our_kernels_a_scan_runs_its_fallback(version, bundle):
    folder = bundle("mamba", "int8", "cuda")
    run_python(WITHOUT_KERNELS, folder, EDGELLM_KERNELS="0", IDLE_ZEROS="1", **environment(version))


def command(*arguments, **variables):
    return run_python(CLI, *arguments, check=False, **variables)


@pytest.mark.parametrize(
    ("without", "variables", "cause"),
    [
        ("libcuda.so", {}, "no NVIDIA driver"),
        ("libcublas", {}, "libcublasLt.so.12: cannot open"),
        (
            None,
            {"IDLE_LAUNCH_ERROR": "209"},
            "no code for NVIDIA GeForce RTX 4060 Laptop GPU (sm_87)",
        ),
        (None, {"PYTHONPATH": ""}, "built without it"),
    ],
)
def test_cuda_is_never_silently_replaced_by_the_cpu(without, variables, cause, bundle):
    folder = bundle("llama-gqa-tied", "int4", "cuda")
    variables = environment(VERSIONS[0], without) | variables
    asked = command("run", folder, "Hi", "--max-tokens=1", "--provider=cuda", **variables)
    assert asked.returncode == 1 and cause in asked.stderr and "Traceback" not in asked.stderr
    automatic = command("run", folder, "Hi", "--max-tokens=1", **variables)
    assert automatic.returncode == 0
    assert "Using the CPU" in automatic.stderr and cause in automatic.stderr
    if without != "libcuda.so":
        doctor = command("doctor", **variables)
        assert doctor.returncode == 1 and cause in doctor.stdout
        assert "rtx-4060-laptop" in doctor.stdout


def test_loading_refuses_what_the_gpu_cannot_hold(bundle):
    folder = bundle("llama-gqa-tied", "int4", "cuda")
    needed = json.loads((folder / "edgellm.json").read_text())["required_bytes"]
    done = command("run", folder, "Hi", IDLE_FREE_BYTES="1000", **environment(VERSIONS[0]))
    assert done.returncode == 1
    assert f"needs {needed:,} bytes for its weights, and 1,000 are free" in done.stderr


def test_the_cuda_kernels_are_compiled_for_every_target():
    needs(shutil.which("nvcc"), "nvcc")
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    targets = ["sm_87", "sm_89", "sm_90", "sm_110", "sm_120"]
    needs(set(targets) <= set(known), "nvcc 13")
    content = kernel_library("cuda").read_bytes()
    assert [target for target in targets if f"-arch {target} ".encode() in content] == targets
