"""A container's CPU quota and out-of-memory kills. Its files are laid out as Linux has them."""

import math
import os

import pytest

from trio_replica_commands.launcher import devices
from trio_replica_commands.launcher.cgroups import count_oom_kills, cpu_quota

V2 = "30 25 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 {root} {mount} rw,relatime - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "38 36 0:34 {root} {mount} rw,relatime - cgroup cgroup rw,cpuset"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("cgroup", "mount", "root", "files", "quota"),
    [
        ("0::/", V2, "/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", V2, "/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/job/a:b", V2, "/", {"job/cpu.max": "2 1", "job/a:b/cpu.max": "8 1"}, 2),
        ("0::/job/step", V2, "/", {"job/step/cpu.max": "3 1", "other/cpu.max": "1 1"}, 3),
        ("0::/../outside", V2, "/", {"../outside/cpu.max": "1 1"}, math.inf),
        ("3:cpu,cpuacct:/docker/1\n0::/", V1, "/docker/1", v1(".", 50000), 0.5),
        ("3:cpu,cpuacct:/pod/c\n2:cpuset:/", V1, "/", v1("pod", 400000) | v1("pod/c", -1), 4),
        ("3:cpu,cpuacct:/", V1, "/", v1(".", -1), math.inf),
        ("3:cpu,cpuacct:/\n2:cpuset:/", CPUSET, "/", v1(".", 50000), math.inf),
    ],
)
def test_the_quota_is_the_tightest_above_us(tmp_path, cgroup, mount, root, files, quota):
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(mount.format(root=root, mount=tmp_path / "fs") + "\n")
    for name, content in files.items():
        file = tmp_path / "fs" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")
    assert cpu_quota(tmp_path) == quota


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "count"), [(0.2, 1), (2.5, 3), (7.5, 8), (64, 8), (math.inf, 8)])
@pytest.mark.parametrize("text", ["cpu", "auto"])
def test_the_count_respects_both_the_quota_and_the_cpuset(monkeypatch, text, quota, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8, 16)))
    monkeypatch.setattr(devices, "cpu_quota", lambda: quota)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.count_processes(text, "false") == count


@pytest.mark.parametrize(
    ("cgroup", "mount", "file", "count"),
    [
        ("0::/job", "cgroup2 cgroup2 rw", "job/memory.events", 2),
        ("0::/job/step", "cgroup2 cgroup2 rw", "job/memory.events", 2),
        ("5:memory:/job", "cgroup cgroup rw,memory", "job/memory.oom_control", 2),
        ("0::/job", "cgroup2 cgroup2 rw", "job/cpu.max", None),
    ],
)
def test_the_count_of_out_of_memory_kills(tmp_path, cgroup, mount, file, count):
    (tmp_path / "job").mkdir()
    (tmp_path / file).write_text("oom_kill_disable 0\noom 5\noom_kill 2\n")
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 / {tmp_path} rw - {mount}\n")
    assert count_oom_kills(tmp_path) == count
