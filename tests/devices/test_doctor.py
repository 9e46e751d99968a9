"""`doctor`, and the faults of an installation."""

import json
import os

import onnx_ir as ir
import pytest

from edgellm.devices import gpus
from edgellm.devices.detection import detect
from edgellm.doctor import checks
from edgellm.doctor.checks import Finding, examine
from edgellm.doctor.probe import GRAPH, SIZE
from edgellm.exporters.onnx.functions import attach_functions
from edgellm.exporters.onnx.nodes import DOMAIN
from edgellm.runtime.backends.libraries import kernel_sets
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
    assert findings["IREE"]["status"] == "ok" and "vulkan" in findings["IREE"]["detail"]
    assert findings["cpu kernels"]["status"] == ("ok" if kernels == "1" else "absent")


@pytest.fixture
def unprobed(monkeypatch):
    """The findings, without the child processes that run a graph on each provider."""
    monkeypatch.setattr(checks, "_probed", lambda subject, *_, **__: Finding(subject, "ok", ""))
    return lambda: {finding.subject: vars(finding) for finding in examine()}


def test_the_kernels_that_run_are_named_and_so_is_a_set_that_cannot(unprobed, monkeypatch):
    best, *others = kernel_sets()
    monkeypatch.setenv("EDGELLM_KERNELS", "1")
    detail = unprobed()["cpu kernels"]["detail"]
    assert f"The {best} kernels" in detail and all(name in detail for name in others)
    foreign = "avx2" if "neon" in kernel_sets() else "neon"
    monkeypatch.setenv("EDGELLM_KERNELS", foreign)
    finding = unprobed()["cpu kernels"]
    assert finding["status"] == "fault" and foreign in finding["detail"]
    assert ", ".join(kernel_sets()) in finding["detail"]


def pci(vendor, driver, kind="0x030000"):
    files = {"vendor": vendor, "class": kind, "uevent": f"DRIVER={driver}\n" if driver else ""}
    return {f"sys/bus/pci/devices/0000:01:00.0/{name}": text for name, text in files.items()}


def render_node(driver):
    return {"dev/dri/renderD128": "", "sys/class/drm/renderD128/device/uevent": f"DRIVER={driver}"}


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "nvidia", "vulkan"),
    [
        pytest.param(pci("0x10de", None), True, False, id="no driver"),
        pytest.param(pci("0x10de", "nvidia") | {"dev/nvidiactl": ""}, True, False, id="driver"),
        pytest.param(pci("0x10de", "nvidia"), False, False, id="not given to the container"),
        pytest.param(pci("0x10de", "vfio-pci"), False, False, id="kept for a VM"),
        pytest.param(pci("0x10de", "pcieport", "0x060400"), False, False, id="a bridge"),
        pytest.param(pci("0x8086", "i915") | render_node("i915"), False, True, id="Intel"),
        pytest.param(pci("0x1af4", None) | render_node("virtio-pci"), False, False, id="a VM"),
    ],
)
def test_a_gpu_is_seen_without_its_libraries(files, nvidia, vulkan, tmp_path):
    root = system(tmp_path, files)
    assert (gpus.has_nvidia_gpu(root), gpus.has_vulkan_gpu(root)) == (nvidia, vulkan)


@pytest.fixture
def without_drivers(tmp_path, monkeypatch):
    if detect().gpu:
        pytest.skip("needs a machine with no NVIDIA driver")
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda files: {f.subject: f for f in examine(system(tmp_path, files))}


def test_no_gpu_is_no_fault(without_drivers):
    findings = without_drivers({})
    assert findings["cuda"].status == findings["webgpu"].status == "absent"
    assert "fault" not in {finding.status for finding in findings.values()}


def test_a_gpu_without_its_driver_is_a_fault(without_drivers):
    findings = without_drivers(pci("0x10de", None))
    for subject, repair in (("cuda", "Install the driver"), ("webgpu", "Vulkan driver")):
        assert findings[subject].status == "fault" and repair in findings[subject].detail
    assert findings["IREE"].status == "fault" and "a cuda device" in findings["IREE"].detail


def test_a_hidden_gpu_is_no_fault(without_drivers, unprobed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert without_drivers(pci("0x10de", None))["cuda"].status == "absent"


def test_iree_alone_is_a_sound_installation():
    code = f"import sys; sys.modules['onnxruntime'] = None; {CLI}"
    findings = json.loads(run_python(code, "doctor", "--json").stdout)
    assert [(f["subject"], f["status"]) for f in findings[1:]] == [
        ("ONNX Runtime", "absent"),
        ("IREE", "ok"),
    ]


def test_both_wheels_are_named_with_the_repair(bundle, unprobed, tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.32.0.dist-info").mkdir()
    repair = "pip uninstall -y onnxruntime onnxruntime-gpu"
    monkeypatch.syspath_prepend(tmp_path)
    assert repair in unprobed()["Wheels"]["detail"]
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
