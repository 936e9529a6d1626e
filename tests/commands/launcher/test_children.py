"""What a child is given, and how it is stopped."""

import json
import os
import pty
import signal
import socket
import sys

import pytest
import trio

from tests.commands.launcher.harness import (
    IDLE,
    alive,
    eventually,
    exit_codes,
    parent,
    python,
    shell,
)
from tests.library.process.programs import held_at_exit, kill
from trio_replica_commands.launcher.placement import Placement

pytestmark = pytest.mark.slow


async def test_children_get_torchruns_variables_on_nodes_of_unequal_size(lab, tmp_path):
    script = tmp_path / "dump.py"
    script.write_text(
        "import json, os, pathlib, sys\n"
        "dump = pathlib.Path(sys.argv[1], os.environ['RANK'])\n"
        "dump.write_text(json.dumps([sys.argv[2:], dict(os.environ)]))\n"
    )
    options = ["--rdzv_id=job", "--leader-args=--port 80", "--worker-args", "--to '{node_rank} b'"]
    command = [
        script,
        tmp_path,
        "{nnodes}",
        '{"a": {"b": 1}}',
        "{other} $HOME",
        "{master_endpoint}",
    ]
    leader = await lab.node(0, 2, *options, *command)
    worker = await lab.node(1, 2, "--nproc_per_node=2", *options, *command)
    assert await exit_codes([leader, worker]) == [0, 0]

    (argv0, env0), _, (argv2, env2) = (json.loads((tmp_path / r).read_text()) for r in "012")
    common = ["2", '{"a": {"b": 1}}', "{other} $HOME", f"127.0.0.1:{env0['MASTER_PORT']}"]
    assert argv0 == [*common, "--port", "80"]
    assert argv2 == [*common, "--to", "1 b"]
    expected = {
        "RANK": "2",
        "LOCAL_RANK": "1",
        "GROUP_RANK": "1",
        "ROLE_RANK": "2",
        "ROLE_NAME": "default",
        "WORLD_SIZE": "3",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "2",
        "ROLE_WORLD_SIZE": "3",
        "CROSS_RANK": "1",
        "CROSS_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": env0["MASTER_PORT"],
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "OMP_NUM_THREADS": "1",
    }
    assert {name: env2.get(name) for name in expected} == expected
    assert "OMP_NUM_THREADS" not in env0


def test_the_endpoint_is_bracketed_for_ipv6():
    fields = dict.fromkeys(Placement.__dataclass_fields__, 0)
    placement = Placement(**fields | {"master_addr": "fd00::1", "master_port": 29500})
    assert placement.fill("{master_endpoint} {master_addr}") == "[fd00::1]:29500 fd00::1"
    for host in "{master_addr}", "[{master_addr}]":
        assert placement.fill_url(f"http://{host}:80/") == "http://[fd00::1]:80/"


async def test_children_can_form_a_replica_of_their_own_with_the_same_secret(lab, tmp_path):
    (tmp_path / "secret").write_text("open sesame\n")
    (tmp_path / "inner.py").write_text("""
import os, trio, trio_replica
async def main():
    async with trio_replica.open_replica() as replica:
        print(await replica.all_gather(replica.rank), os.environ["TRIO_REPLICA_SECRET"][::-1])
        await replica.finish()
trio.run(main)
""")
    options = ["--local", "--nnodes=2", "--secret-file=secret"]
    node = await lab.run(*options, "-m", "inner", cwd=tmp_path)
    assert await node.exit_code() == 0
    assert sorted(node.out.splitlines()) == [f"[{rank}] [0, 1] emases nepo" for rank in (0, 1)]
    assert "sesame" not in node.err


async def test_a_child_inherits_stdin_and_nothing_else_of_ours(lab, tmp_path):
    (tmp_path / "in").write_bytes(b"typed\n")
    # Built-ins only until the masks are read: a shell blocks every signal while it forks.
    masks = "while read -r line; do case $line in Sig[BI]*) echo $line;; esac; done"
    script = f"{masks} </proc/$$/status; cat; ls /proc/$$/fd; true"
    with (tmp_path / "in").open() as stdin:
        node = await lab.run("--nproc-per-node=1", "sh", "-c", script, stdin=stdin)
    assert await node.exit_code() == 0
    _, blocked, _, ignored, typed, *fds = node.out.split()
    assert (typed, fds) == ("typed", ["0", "1", "2"])
    for number in signal.SIGPIPE, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGXFSZ:
        assert not (int(ignored, 16) | int(blocked, 16)) & 1 << (number - 1)


async def test_a_terminal_shows_who_is_missing_and_is_then_tidied(lab):
    ours, theirs = pty.openpty()
    leader = await lab.node(0, 4, "true", stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    async with trio.lowlevel.FdStream(ours) as terminal:
        with trio.fail_after(60):
            while b"[#####...............] 1 of 4 nodes; missing 1-3" not in screen:
                screen += await terminal.receive_some()
            leader.signal(signal.SIGINT)
            while b"assembled\r\n" not in screen:
                screen += await terminal.receive_some()
        assert await leader.exit_code() == 130
    assert b"missing" not in screen.rpartition(b"\r\x1b[K")[2]


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; echo unreached', "sh"]])
async def test_after_sigterm_a_script_still_has_its_data_loader_while_it_saves(lab, wrapper):
    script = python("""
import os, signal, subprocess, time
loader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up", os.getpid())
signal.sigwait([signal.SIGTERM])
time.sleep(0.2)
print("saved", loader.communicate("the last batch")[0])
""")
    node = await lab.run(*wrapper, *script)
    await node.child()
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert node.out.endswith("saved the last batch\n")


async def test_the_children_of_a_node_are_all_asked_before_any_has_stopped(lab):
    node = await lab.run("--nproc-per-node=3", "--grace=600", *shell("trap 'echo asked' TERM"))
    children = [await node.child(n) for n in (1, 2, 3)]
    node.signal(signal.SIGTERM)
    await node.says("asked", 3)
    for child in children:
        kill(child)
    assert await node.exit_code() == 143


async def test_a_killed_guardian_costs_nothing_that_the_entrypoint_started(lab):
    entrypoint = ["sh", "-c", 'sleep 600 >&- 2>&- & echo sidecar $!; exec "$@"', "sh"]
    launcher = [sys.executable, "-m", "trio_replica", "run", "--nproc-per-node=2"]
    node = await lab.spawn([*entrypoint, *launcher, *IDLE])
    sidecar = int(await node.says(r"sidecar (\d+)"))
    try:
        children = [await node.child(n) for n in (1, 2)]
        await node.says("started sh")
        kill(parent(children[1]))
        assert await node.exit_code() == 1
        assert "guardian" in node.last_words()
        assert "was killed by SIGTERM, which we sent" in node.err
        assert not any(map(alive, children))
        assert alive(sidecar)
    finally:
        kill(sidecar)


async def test_no_restart_happens_beside_a_child_that_cannot_be_killed(lab):
    impatient = (
        "import runpy, trio_replica._process.child as rules; rules.STUCK_SECONDS = 0.5; "
        "runpy.run_module('trio_replica', run_name='__main__')"
    )
    options = ["--nproc-per-node=2", "--max-restarts=3", "--grace=0"]
    deaf = ["sh", "-c", f"trap '' TERM; {IDLE[2]} >&- 2>&-"]
    node = await lab.spawn([sys.executable, "-c", impatient, "run", *options, *deaf])
    held, crashed = await node.child(1), await node.child(2)
    await eventually(lambda: not os.path.exists(f"/proc/{held}/fd/1"))
    with held_at_exit(held):
        kill(crashed)
        assert await node.exit_code() == 1
    assert node.out.count("up ") == 2
    assert socket.gethostname() in node.err.splitlines()[-1]
    assert f"pid {held} outlived SIGKILL" in node.err.splitlines()[-1]


@pytest.mark.parametrize(
    "name", ["node_rank", "nnodes", "master_addr", "master_port", "master_endpoint", "node_addr"]
)
async def test_a_shells_variable_is_no_placeholder(lab, name):
    job = await lab.run("sh", "-c", f"{name}=9; echo ${{{name}}} ${{unset:-{{nnodes}}}}")
    assert (await job.exit_code(), job.out) == (0, "9 1\n")
