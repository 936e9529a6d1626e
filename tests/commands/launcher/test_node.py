"""One failure ends every node, and every node says which."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.commands.launcher.harness import (
    IDLE,
    alive,
    eventually,
    exit_codes,
    parent,
    python,
    shell,
)
from trio_replica import RankLost, open_replica
from trio_replica_commands.launcher.job import VERSION_CONFIG

# What a peer must say to be taken for a launcher.
CONFIG = {"--serve": False, "--max-restarts": 0, "trio_replica.max_restarts": 0, **VERSION_CONFIG}


async def test_every_node_names_the_first_failure_and_exits_with_its_code(lab):
    crash = r"""trap 'printf "out of \033[31mmemory\a\n" >&2; exit 7' USR2"""
    nodes = await lab.nodes(3, *shell(crash))
    children = [await node.child() for node in nodes]
    os.kill(children[2], signal.SIGUSR2)

    assert await exit_codes(nodes) == [7, 7, 7]
    for node in nodes:
        assert node.last_words() == (
            f"first failure: node 2 on {socket.gethostname()}: "
            f"sh (RANK 2, pid {children[2]}) exited with code 7\n"
            "    | out of memory\\x07\n"
            "  evidence: how the child ended\n"
        )
    assert f"pid {children[1]}) was killed by SIGTERM, which we sent" in nodes[1].err
    assert not any(map(alive, children))


async def test_a_killed_idle_child_is_reported_before_anything_is_stopped(lab):
    # Standard output does not pass through the launcher, so it can overtake the log.
    child = shell("trap 'echo bye; exit' TERM")
    node = await lab.run("--nproc-per-node=2", *child, stderr=subprocess.STDOUT)
    os.kill(await node.child(2), signal.SIGKILL)

    assert await node.exit_code() == 128 + signal.SIGKILL
    assert node.out.index("was killed by SIGKILL") < node.out.index("bye")


async def test_a_culprit_that_is_slower_than_its_victim_is_still_shown(lab):
    victim = await lab.node(0, 2, *shell("trap 'echo peer closed >&2; exit 1' USR2"))
    culprit = await lab.node(1, 2, *shell("echo CUDA error >&2; trap 'exit 42' TERM"))
    await culprit.child()
    os.kill(await victim.child(), signal.SIGUSR2)

    assert await exit_codes([victim, culprit]) == [1, 1]
    assert "exited with code 42 after we sent SIGTERM\n    | CUDA error\n" in culprit.err
    assert culprit.last_words() == victim.last_words()


async def test_workers_fail_when_the_leader_dies(lab):
    leader, worker = await lab.nodes(2, *IDLE)
    children = [await leader.child(), await worker.child()]
    leader.signal(signal.SIGKILL)

    assert await exit_codes([leader, worker]) == [-signal.SIGKILL, 1]
    assert f"node 0 ({socket.gethostname()}, pid {leader.pid})" in worker.last_words()
    assert not any(map(alive, children))


async def test_a_frozen_worker_fails_the_leaders_health_check_with_no_traffic(lab):
    options = ["--serve", "--silence-timeout=2", "--health-addr=127.0.0.1:0", "--grace=600"]
    leader = await lab.node(0, 2, *options, *shell("trap 'echo asked' TERM"))
    worker = await lab.node(1, 2, "--serve", *IDLE)
    await leader.says("every node is ready")
    child = await leader.child()
    worker.signal(signal.SIGSTOP)

    await leader.says("asked")
    assert await leader.get("/readyz") == (503, "stopping\n")
    assert await leader.get("/livez") == (200, "ok\n")
    os.kill(child, signal.SIGKILL)
    assert await leader.exit_code() == 1
    assert "node 1" in leader.last_words()


async def test_under_serve_an_exit_with_zero_fails_every_node(lab):
    leader = await lab.node(0, 2, "--serve", "true")
    worker = await lab.node(1, 2, "--serve", *IDLE)
    assert await exit_codes([leader, worker]) == [1, 1]
    assert "exited with code 0, though nobody asked it to stop" in worker.last_words()


async def test_a_child_that_exits_with_zero_waits_for_the_others(lab):
    leader = await lab.node(0, 2, "--health-addr=127.0.0.1:0", "true")
    worker = await lab.node(1, 2, *shell("trap 'exit 0' USR2"))
    child = await worker.child()

    async def leader_is_done():
        return (await leader.status())["state"] == "done"

    await eventually(leader_is_done)
    assert alive(child)
    os.kill(child, signal.SIGUSR2)
    assert await exit_codes([leader, worker]) == [0, 0]


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [("no-such-engine", 127, "No such file or directory"), ("/dev/null", 126, "Permission denied")],
)
async def test_a_command_that_cannot_start_is_a_failure_like_any_other(lab, command, code, cause):
    nodes = [await lab.node(0, 2, *IDLE), await lab.node(1, 2, command)]
    assert await exit_codes(nodes) == [code, code]
    assert f"{command} could not be started: {cause}" in nodes[0].last_words()


async def test_a_setting_that_only_the_library_can_refuse_is_still_bad_usage(lab):
    node = await lab.run("--name", "a" * 2000, "true")
    assert await node.exit_code() == 2
    assert "name must be" in node.err


async def test_running_out_of_descriptors_is_a_plain_error(lab):
    limited = ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh", sys.executable, "-m", "trio_replica"]
    node = await lab.spawn([*limited, "run", "--local", "--nnodes=40", "true"])
    assert await node.exit_code() == 1
    assert "Too many open files" in node.err.splitlines()[-1]


async def test_a_peers_text_stays_text_and_its_nonsense_is_no_exit_code(lab):
    text = await lab.node(1, 3, *IDLE)
    as_json = await lab.node(2, 3, "--log-format=json", *IDLE)
    with pytest.raises(RankLost):
        async with open_replica(lab.addr, rank=0, nnodes=3, config=CONFIG) as replica:
            replica.fail("one\n\x1b]0;two\x9b", data={"exit_code": 0})
            await replica.barrier()

    assert await exit_codes([text, as_json]) == [1, 1]
    assert "one\\n\\x1b]0;two\\x9b" in text.last_words()
    assert as_json.err.isascii()
    last = [json.loads(line) for line in as_json.err.splitlines()][-1]
    assert (last["level"], last["failed_rank"], last["exit_code"]) == ("error", 0, 1)


async def test_nothing_that_a_peer_sends_reaches_a_command(lab):
    node = await lab.node(1, 2, "echo", "{master_port}")
    with pytest.raises(RankLost, match="malformed message"):
        async with open_replica(lab.addr, rank=0, nnodes=2, config=CONFIG) as replica:
            await replica.all_gather([0, []])  # The handover.
            await replica.all_gather([1, ["--trust-remote-code", 1]])
            await replica.barrier()
    assert await node.exit_code() == 1
    assert node.out == ""


TREE = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0 and os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)  # which makes a daemon of the last one
os.write(1, b"up %d\\n" % os.getpid())
time.sleep(600)
"""


async def test_killing_the_launchers_whole_group_leaves_no_descendant(lab):
    node = await lab.run(*python(TREE), start_new_session=True)
    tree = [await node.child(n) for n in (1, 2, 3)]
    guardian = parent(int(await node.says(r"started .* \(pid (\d+)\)")))
    assert len({os.getsid(pid) for pid in tree}) == 2
    os.killpg(node.pid, signal.SIGKILL)
    await eventually(lambda: not any(map(alive, [guardian, *tree])))


async def test_killing_the_guardian_fails_the_job_and_leaves_no_descendant(lab):
    node = await lab.run(*python(TREE))
    tree = [await node.child(n) for n in (1, 2, 3)]
    os.kill(parent(int(await node.says(r"started .* \(pid (\d+)\)"))), signal.SIGKILL)
    assert await node.exit_code() == 1
    assert "guardian" in node.last_words()
    assert not any(map(alive, tree))


async def test_a_daemon_left_by_a_finished_job_is_asked_to_stop(lab):
    code = """
import os, signal, time
ready_in, ready_out = os.pipe()
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: (print("asked"), os._exit(0)))
    os.write(ready_out, b"x")
    time.sleep(600)
os.read(ready_in, 1)
"""
    node = await lab.run("--grace=600", *python(code))
    assert await node.exit_code() == 0
    assert node.out == "asked\n"


async def test_a_duplicate_rank_and_a_different_config_are_refused(lab):
    leader = await lab.node(0, 3, "--config=model=a", *IDLE)
    await lab.node(1, 3, "--config=model=a", *IDLE)
    await leader.says("a worker joined")
    twin = await lab.node(1, 3, "--config=model=a", *IDLE)
    odd = await lab.node(2, 3, "--config=model=b", *IDLE)

    assert await exit_codes([twin, odd]) == [1, 1]
    assert "claims seat 1" in twin.err.splitlines()[-1]
    assert "Give each node a --rank of its own" in twin.err.splitlines()[-1]
    assert "model" in odd.err.splitlines()[-1]
    assert leader.running
    assert twin.out == odd.out == leader.out == ""


async def test_a_log_record_factory_that_sets_our_names_ends_no_launcher(lab):
    # A site's start-up hook can do this to any Python process, ours included.
    program = (
        "import logging, runpy\n"
        "class Record(logging.LogRecord):\n"
        "    def __init__(self, *args, **kwargs):\n"
        "        super().__init__(*args, **kwargs)\n"
        "        self.host = self.pid = self.pids = self.exit_code = 'theirs'\n"
        "logging.setLogRecordFactory(Record)\n"
        "runpy.run_module('trio_replica', run_name='__main__')"
    )
    run = [sys.executable, "-c", program, "run", "--max-restarts=1"]
    node = await lab.spawn([*run, "sh", "-c", "exit 7"])
    assert await node.exit_code() == 7
    assert "restart 1 of 1" in node.err and "exited with code 7" in node.last_words()
