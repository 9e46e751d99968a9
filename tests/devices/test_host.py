import pytest

from edgellm.devices import host

V1 = "cpu,cpuacct/docker/a/cpu.cfs_{}_us"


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
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(32))
    own = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (own | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.default_threads(tmp_path) == threads
