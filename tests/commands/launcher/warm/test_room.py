"""`--warm` keeps no standby without room. Linux's files are laid out here as it has them."""

import os
from contextlib import asynccontextmanager

import pytest
import trio

from trio_replica_commands.launcher.cgroups import memory_limits
from trio_replica_commands.launcher.warm import room, standbys

MIB = 2**20
V2 = "30 25 0:26 / {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 / {mount} rw,relatime - cgroup cgroup rw,memory"
UNLIMITED = 9223372036854771712


def v2(folder, limit, used, stat="", high="max"):
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"{folder}/memory.{name}": content for name, content in files.items()}


def v1(folder, limit, used, stat=""):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"{folder}/memory.{name}": content for name, content in files.items()}


def lay_out(folder, cgroup, mount, files):
    (folder / "cgroup").write_text(cgroup + "\n")
    (folder / "mountinfo").write_text(mount.format(mount=folder / "fs") + "\n")
    for name, content in files.items():
        file = folder / "fs" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")


CACHE_2 = "file 80\nshmem 50\nactive_file 10\ninactive_file 20\nslab_reclaimable 5"
CACHE_1 = "total_cache 80\ninactive_file 1\ntotal_active_file 10\ntotal_inactive_file 20"


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "limits"),
    [
        ("0::/", V2, v2(".", 100, 60), [(100, 40)]),
        ("0::/", V2, v2(".", "max", 60), []),
        ("0::/", V2, v2(".", 100, 100, CACHE_2), [(100, 35)]),
        ("0::/", V2, v2(".", 100, 90, high=80), [(80, 0)]),
        ("0::/pod/c", V2, v2("pod", 200, 190) | v2("pod/c", 100, 10), [(100, 90), (200, 10)]),
        ("0::/job/step", V2, v2("job", 100, 60), [(100, 40)]),
        ("0::/", V2, v2(".", 100, "nonsense"), []),
        ("4:memory:/\n0::/", V1, v1(".", 100, 100, CACHE_1), [(100, 30)]),
        ("4:memory:/", V1, v1(".", UNLIMITED, 60), []),
        ("4:memory:/job/step", V1, v1("job", 100, 60) | v1("job/step", UNLIMITED, 5), [(100, 40)]),
        ("4:memory:/", V1, v1(".", UNLIMITED, 60, "hierarchical_memory_limit 100"), [(100, 40)]),
    ],
)
def test_every_limit_above_us_counts_and_the_page_cache_does_not(
    tmp_path, cgroup, mount, files, limits
):
    lay_out(tmp_path, cgroup, mount, files)
    assert [(each.total, each.available) for each in memory_limits(tmp_path)] == limits


class Node:
    """The launcher's side of `--warm`, in a container of 4096 MiB. No process is real."""

    def __init__(self, folder, caplog):
        self.folder = folder
        self.children = []  # Each is "cold" or "warm".
        self.standbys = 0  # How many were ever started.
        self.alive = 0  # How many of those are, whether or not they have become children.
        self._caplog = caplog
        self.has_left(4000)

    def has_left(self, mib, *, machine=60_000):
        lay_out(self.folder, "0::/", V2, v2(".", 4096 * MIB, (4096 - mib) * MIB))
        meminfo = f"MemTotal: {64_000 * 1024} kB\nMemFree: 1 kB\nMemAvailable: {machine * 1024} kB"
        (self.folder / "meminfo").write_text(meminfo)

    @property
    def warnings(self):
        return self._caplog.messages

    def open(self, nproc=1, preload=(), re_forms=True):
        return standbys.open_warm_starts(
            command=["python", "train.py"],
            environs=[{}] * nproc,
            open_cold=self._open_cold,
            volatile=(),
            unknown_before_assembly=(),
            preload=preload,
            re_forms=re_forms,
            folder=self.folder,
        )

    @asynccontextmanager
    async def attempt(self, starts):
        async def run(start, task_status):
            async with start.open_child(["python", "train.py"], {"RANK": "0"}, None, None) as child:
                self.children.append(child.kind)
                task_status.started()
                await trio.sleep_forever()

        async with trio.open_nursery() as nursery:
            for start in starts:
                await nursery.start(run, start)
            yield
            nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def _open_cold(self, local_rank, argv, environ, stdout, stderr, descriptors):
        if not descriptors:
            yield Process("cold")
            return
        self.standbys += 1
        self.alive += 1
        try:
            with trio.socket.socket(fileno=os.dup(descriptors[0])) as connection:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(stand_by, connection)
                    yield Process("warm")
                    nursery.cancel_scope.cancel()
        finally:
            self.alive -= 1


class Process:
    def __init__(self, kind):
        self.kind = kind

    async def stop(self, grace):
        pass


async def stand_by(connection):
    heard = b""
    while heard.count(b"\n") < 2:  # The plan, and then its turn.
        heard += await connection.recv(65536)
    await connection.send(b'{"type": "Taken"}\n{"type": "Started"}\n')


@pytest.fixture
def node(tmp_path, monkeypatch, caplog):
    async def no_reason(command, environ):
        return None

    monkeypatch.setattr(standbys, "_why_not_warm", no_reason)
    monkeypatch.setattr(room, "memory_limits", lambda: memory_limits(tmp_path))
    monkeypatch.setattr(room, "_MEMINFO", tmp_path / "meminfo")
    return Node(tmp_path, caplog)


async def two_attempts(node, **options):
    async with node.open(**options) as starts:
        for _ in range(2):
            async with node.attempt(starts):
                await trio.sleep(5)


async def test_with_room_a_restart_is_warm(node, autojump_clock):
    node.has_left(600)
    await two_attempts(node)
    assert (node.children, node.warnings) == (["cold", "warm"], [])


async def test_a_system_that_does_not_say_what_is_left_is_warm(node, autojump_clock):
    for name in "cgroup", "meminfo":
        (node.folder / name).unlink()
    await two_attempts(node)
    assert (node.children, node.warnings) == (["cold", "warm"], [])


@pytest.mark.parametrize("preload", [(), ["torch"]])
@pytest.mark.parametrize(
    ("cgroup", "machine", "nproc", "words"),
    [
        (500, 60_000, 1, "only 500 MiB of the cgroup's 4096 MiB of memory is left"),
        (4000, 500, 1, "only 500 MiB of the machine's 64000 MiB of memory is left"),
        (1200, 60_000, 8, "--warm needs 1280 MiB to spare"),  # Some of the eight would fit.
    ],
)
async def test_no_standby_starts_without_room(
    node, autojump_clock, cgroup, machine, nproc, words, preload
):
    node.has_left(cgroup, machine=machine)
    await two_attempts(node, nproc=nproc, preload=preload)
    assert node.standbys == 0 and node.children == ["cold"] * 2 * nproc
    [warning] = node.warnings
    assert warning.startswith("starting cold: ") and words in warning


async def test_standbys_are_gone_before_growing_children_need_their_memory(node, autojump_clock):
    async with node.open(nproc=2) as starts:
        async with node.attempt(starts):
            await trio.sleep(3600)
            assert node.alive == 2
            for left in range(4000, 500, -100):  # 10 GiB a second
                node.has_left(left)
                await trio.sleep(0.01)
            assert node.alive == 0
        node.has_left(4000)
        async with node.attempt(starts):
            await trio.sleep(5)
    assert node.standbys == 2 and node.children == ["cold"] * 4
    [warning] = node.warnings
    assert "keeps no standby from now on" in warning


async def test_a_standby_that_waits_for_the_first_attempt_is_watched_too(node, autojump_clock):
    async with node.open(preload=["torch"]) as starts:
        node.has_left(100)
        await trio.sleep(1)
        assert (node.standbys, node.alive) == (1, 0)
        async with node.attempt(starts):
            pass
    assert node.children == ["cold"] and len(node.warnings) == 1


@pytest.mark.parametrize(("re_forms", "delay"), [(False, 5), (True, 0), (True, 5)])
async def test_a_standby_that_has_become_the_child_is_never_given_up(
    node, autojump_clock, re_forms, delay
):
    async with node.open(preload=["torch"], re_forms=re_forms) as starts, node.attempt(starts):
        await trio.sleep(delay)
        node.has_left(100)
        await trio.sleep(5)
        assert node.children == ["warm"] and node.alive == 1
    assert len(node.warnings) == int(re_forms)
