import gc
import os
from types import SimpleNamespace

import pytest

import edgellm
from edgellm.devices import detection, host

V1 = "cpu,cpuacct/docker/a/cpu.cfs_{}_us"
MB = 10**6


def fake_root(root, groups, files):
    placed = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (placed | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/a",
            {V1.format("quota"): "200000", V1.format("period"): "50000"},
            4,
        ),
        ("4:cpu,cpuacct:/docker/a", {V1.format("quota"): "-1", V1.format("period"): "50000"}, 16),
        # The container sees its own group as the root, and the host's name for it.
        ("4:cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "2", "cpu/cpu.cfs_period_us": "1"}, 2),
        ("", {}, 16),
    ],
)
def test_the_default_threads_fit_a_containers_quota(groups, files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    assert host.default_threads(fake_root(tmp_path, groups, files)) == threads


def v2(group, limit, used=0, **stat):
    listed = "\n".join(f"{name} {megabytes * MB}" for name, megabytes in stat.items())
    files = {"memory.max": limit and limit * MB, "memory.current": used * MB, "memory.stat": listed}
    return {f"./{group}/{name}": "max" if text is None else text for name, text in files.items()}


def v1(group, limit, used=0, **stat):
    texts = v2(group, limit or 2**63 // MB, used, **stat).values()
    names = ("limit_in_bytes", "usage_in_bytes", "stat")
    return {f"memory/{group}/memory.{name}": text for name, text in zip(names, texts, strict=True)}


@pytest.mark.parametrize(
    ("groups", "files", "megabytes"),
    [
        ("", {}, 8000),
        ("0::/", v2("", None, 30), 8000),
        ("0::/", v2("", 100, 30), 70),
        ("0::/", v2("", 99000, 30), 8000),
        ("0::/", v2("", 100, 101), 0),
        ("0::/", v2("", 100, 90, active_file=20, inactive_file=30, slab_reclaimable=5), 65),
        ("0::/", v2("", 100, 90, file=60, shmem=50, inactive_file=10), 20),  # tmpfs cannot go
        ("0::/", v2("", 100, 30) | {"memory.high": 80 * MB}, 50),
        ("0::/a/b", v2("a", 500, 480) | v2("a/b", 100, 30), 20),  # a sibling uses the rest
        ("0::/a/b", v2("a", 500, 30) | v2("a/b", None, 30), 470),
        ("4:memory:/a", v1("a", None, 30), 8000),
        ("4:memory:/a", v1("a", 100, 90, total_active_file=20, total_inactive_file=30), 60),
        ("4:memory:/a/b", v1("a", 100, 40) | v1("a/b", None, 30), 60),
        ("4:memory:/docker/a\n0::/", v1("", 100, 30), 70),
        ("4:memory:/docker/a", v1("", None, 30, hierarchical_memory_limit=100), 70),
    ],
)
def test_free_memory_fits_a_containers_limit(groups, files, megabytes, tmp_path, monkeypatch):
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=8000 * MB))
    monkeypatch.setattr(host, "_mapped_weights", {})
    assert host.available_memory(fake_root(tmp_path, groups, files)) == megabytes * MB


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Puts this process in a container with so many bytes."""
    monkeypatch.setattr(host, "_mapped_weights", {})
    available = host.available_memory

    def set_limit(size):
        root = fake_root(tmp_path / str(size), "0::/", {"memory.max": size})
        monkeypatch.setattr(host, "available_memory", lambda: available(root))

    return set_limit


def test_loading_and_the_prefix_cache_see_the_limit_and_the_mapped_weights(bundle, limit):
    folder = bundle(precision="int8")
    weights = edgellm.load(folder).manifest.required_bytes
    gc.collect()
    limit(weights - 1)
    with pytest.raises(edgellm.EdgellmError, match="for its weights"):
        edgellm.load(folder)

    limit(3 * weights)
    model = edgellm.load(folder)
    free = host.available_memory()
    assert 2 * weights <= free < 2.2 * weights
    assert model.scheduler._batcher.prefixes.budget == free // 8
    twin = edgellm.load(folder)
    assert host.available_memory() == free
    del model, twin
    gc.collect()
    assert host.available_memory() == 3 * weights


def test_the_profile_for_plan_and_doctor_has_the_limit(limit):
    limit(100 * MB)
    assert detection.find_profile("auto").memory_gb == 0.1
