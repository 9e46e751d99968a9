"""Profiles, and recognising a board."""

import json

import pytest

import edgellm
from edgellm import EdgellmError
from edgellm.devices import host, nvidia
from edgellm.devices.detection import detect
from edgellm.devices.profiles import Profile, read_profile

RELEASE = "# R36 (release), REVISION: 4.7, GCID: 1, BOARD: generic, EABI: aarch64\n"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    def refuse():
        raise nvidia.NoGpu

    monkeypatch.setattr(nvidia, "first_gpu", refuse)


def machine(root, **files):
    (root / "proc/device-tree").mkdir(parents=True)
    (root / "etc").mkdir()
    for name, text in files.items():
        (root / ("etc" if "release" in name else "proc/device-tree") / name).write_text(text)
    return detect(root)


@pytest.mark.parametrize(
    ("board", "gigabytes", "name"),
    [
        ("NVIDIA Jetson Orin Nano Developer Kit", 7.9, "jetson-orin-nano"),
        ("NVIDIA Jetson Orin Nano Engineering Reference Kit Super", 7.9, "jetson-orin-nano-super"),
        ("Jetson Orin NX Engineering Reference Developer Kit", 7.9, "jetson-orin-nx-8gb"),
        ("NVIDIA Jetson Orin NX Engineering Reference Kit Super", 16, "jetson-orin-nx-16gb"),
        ("NVIDIA Jetson AGX Orin Developer Kit", 65, "jetson-agx-orin-64gb"),
        ("NVIDIA Jetson AGX Thor Developer Kit", 132, "jetson-agx-thor"),
        ("Raspberry Pi 5 Model B Rev 1.0", 8.4, "raspberry-pi-5"),
        ("Some other board", 8, "cpu"),
    ],
)
def test_a_board_is_known_by_its_name_and_memory(board, gigabytes, name, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "total_memory", lambda: gigabytes * 1e9)
    monkeypatch.setattr(host, "available_memory", lambda: 3e9)
    found = machine(tmp_path, model=f"{board}\0")
    assert (found.profile.name, found.board, found.profile.memory_gb) == (name, board, 3)


def test_a_container_without_the_name_is_still_a_jetson(tmp_path):
    found = machine(tmp_path / "a", nv_tegra_release=RELEASE)
    assert (found.profile.name, found.jetson_linux) == ("jetson-orin-nano", "36.4.7")
    chip = machine(tmp_path / "b", compatible="nvidia,p3834\0nvidia,tegra264\0")
    assert chip.profile.name == "jetson-agx-thor"


def test_an_unknown_gpu_is_generic_with_its_own_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "first_gpu", lambda: nvidia.Gpu("RTX 3060", (8, 6), False, 12e9))
    profile = machine(tmp_path).profile
    assert (profile.name, profile.memory_gb, profile.shared_memory) == ("cuda", 12, False)


def test_a_file_is_read_as_people_save_it(tmp_path):
    path = tmp_path / "mine.json"
    path.write_bytes(b'\xef\xbb\xbf{"name": "mine",\r\n "provider": "cuda", "memory_gb": 4}\r\n')
    assert read_profile(str(path)).memory_gb == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '{"name": "a", "provider": "cpu", "memory": 4}',
            'unknown field, "memory". Use .*memory_gb',
        ),
        ('{"name": "a", "provider": "cpu", "activations": "fp16"}', "only fp32"),
        ('{"name": "a", "provider": "webgpu", "onnxruntime": "1.23"}', "1.32 or later"),
        ('{"name": "a", "provider": "rocm"}', 'provider must be "cpu", .* not "rocm"'),
        ('{"name": "a"}', "it needs a provider"),
        ('{"name": " ", "provider": "cpu"}', "name must be a text of 1 to 200"),
        (r'{"name": "a\nb", "provider": "cpu"}', "must be one line"),
        (r'{"name": "a\u001b[2J", "provider": "cpu"}', "no tabs or control codes"),
        (r'{"name": "a\ud83d", "provider": "cpu"}', "name must be"),
        ('{"onnxruntime": 1.23}', 'a version in quotes, such as "1.23", not 1.23'),
        ('{"memory_gb": "8 GB"}', 'no quotes or unit, such as 7.4, not "8 GB"'),
        ('{"memory_gb": NaN}', "memory_gb must be a number above 0"),
        ('{"architecture": "arm64"}', 'architecture must be .*"aarch64".* not "arm64"'),
        ('{"name": "a"\n"provider": "cpu"}', "not JSON at line 2, column 1"),
        ("[]", "must be one JSON object"),
        pytest.param("[" * 50_000, "must be one JSON object", id="deep"),
        pytest.param("{}" + " " * 70_000, "over 65,536 characters", id="long"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(content, message, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(EdgellmError, match=message):
        read_profile(str(tmp_path / "bad.json"))


@pytest.mark.parametrize("field", Profile.__struct_fields__)
def test_each_field_says_what_it_takes(field, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({field: []}))
    with pytest.raises(EdgellmError, match=rf"{field} must be [^`$^]+, not \[\]\.$"):
        read_profile(str(tmp_path / "bad.json"))


def test_an_ordinary_name_is_kept_as_it_is_written(checkpoint, tmp_path):
    name = 'Raspberry Pi 5 (8\xa0GB) / Zoë\'s "樹莓派" <b> {0} %s'
    path, source = tmp_path / "pi.json", checkpoint("llama-gqa-tied")
    path.write_text(json.dumps({"name": name, "provider": "cpu", "memory_gb": 7.4}))
    assert edgellm.plan(source, path).device == name
    exported = edgellm.export(source, tmp_path / "out", device=path)
    assert edgellm.load(exported).manifest.device == name


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(EdgellmError, match="jetson-orin-nano"):
        read_profile("jetson")
