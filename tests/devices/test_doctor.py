"""`doctor`, and the faults of an installation."""

import json
import os

import onnx_ir as ir
import pytest

from edgellm.doctor.probe import GRAPH, SIZE
from edgellm.exporters.onnx.functions import attach_functions
from edgellm.exporters.onnx.translate import DOMAIN
from edgellm.runtime.libraries import kernel_sets
from tests.support import CLI, run_python, tool


def build_probe():
    real, whole = ir.DataType.FLOAT, ir.DataType.INT64
    inputs = [
        ir.val("x", real, ["tokens", SIZE]),
        ir.val("codes", ir.DataType.UINT8, [SIZE, 1, 16]),
        ir.val("scales", real, [SIZE, 1]),
        ir.val("state", real, [1, 1, SIZE]),
        ir.val("slots", whole, ["tokens"]),
        ir.val("positions", whole, ["tokens"]),
        ir.val("taps", real, [2, SIZE]),
    ]
    product, outputs = ir.val("product", real), [ir.val("y", real), ir.val("after", real)]
    sizes = {"K": SIZE, "N": SIZE, "bits": 4, "block_size": 32}
    options = {"x_offset": 0, "activation": 0}
    nodes = [
        ir.node("MatMulNBits", inputs[:3], sizes, domain="com.microsoft", outputs=[product]),
        ir.node("CausalConv", [product, *inputs[3:]], options, domain=DOMAIN, outputs=outputs),
    ]
    model = ir.Model(ir.Graph(inputs, outputs, nodes=nodes, name="probe"), ir_version=10)
    attach_functions(model)
    return ir.to_proto(model).SerializeToString()


def test_the_probe_is_the_graph_that_this_builds():
    if os.environ.get("WRITE_PROBE"):
        GRAPH.write_bytes(build_probe())
    assert GRAPH.read_bytes() == build_probe(), "run this test with WRITE_PROBE=1"


def doctor(**variables):
    done = run_python(CLI, "doctor", "--json", check=False, **variables)
    findings = {finding["subject"]: finding for finding in json.loads(done.stdout)}
    assert done.returncode == any(finding["status"] == "fault" for finding in findings.values())
    return findings


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_a_sound_machine_passes(kernels):
    tool("vulkan")
    findings = doctor(EDGELLM_KERNELS=kernels)
    assert findings["cpu"]["status"] == findings["webgpu"]["status"] == "ok"
    assert findings["cpu kernels"]["status"] == ("ok" if kernels == "1" else "absent")


def test_the_kernels_that_run_are_named_and_so_is_a_set_that_cannot():
    best, *others = kernel_sets()
    detail = doctor()["cpu kernels"]["detail"]
    assert f"The {best} kernels" in detail and all(name in detail for name in others)
    foreign = "avx2" if "neon" in kernel_sets() else "neon"
    finding = doctor(EDGELLM_KERNELS=foreign)["cpu kernels"]
    assert finding["status"] == "fault" and foreign in finding["detail"]
    assert ", ".join(kernel_sets()) in finding["detail"]


def test_webgpu_without_a_driver_names_one(tmp_path):
    finding = doctor(VK_DRIVER_FILES=str(tmp_path / "none.json"))["webgpu"]
    assert finding["status"] == "fault" and "Vulkan driver" in finding["detail"]


def test_both_wheels_are_named_with_the_repair(bundle, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.32.0.dist-info").mkdir()
    repair = "pip uninstall -y onnxruntime onnxruntime-gpu"
    assert repair in doctor(PYTHONPATH=str(tmp_path))["Wheels"]["detail"]
    load = "import edgellm, sys; edgellm.load(sys.argv[1])"
    assert repair in run_python(load, bundle(), PYTHONPATH=str(tmp_path)).stderr


@pytest.mark.parametrize(
    ("module", "repair"),
    [
        ("raise ImportError('numpy.core.multiarray failed to import')", 'pip install "numpy<2"'),
        ("InferenceSession, __version__ = None, '1.17.0'", "JetPack 6.1 or later"),
        ("", "--force-reinstall"),
    ],
)
def test_a_broken_or_old_onnxruntime_is_named_with_the_repair(module, repair, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(module)
    finding = doctor(PYTHONPATH=str(tmp_path))["ONNX Runtime"]
    assert finding["status"] == "fault" and repair in finding["detail"]
