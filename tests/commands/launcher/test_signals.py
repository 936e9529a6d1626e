"""Signals end a job, or drain a server."""

import contextlib
import os
import signal

import pytest
import trio

from tests.commands.launcher.harness import (
    IDLE,
    PATIENCE,
    alive,
    eventually,
    exit_codes,
    parent,
    python,
    shell,
)
from trio_replica import RankLost, open_replica
from trio_replica._restart.arguments import MAX_RESTARTS_KEY
from trio_replica_commands.launcher.job import VERSION_CONFIG

pytestmark = pytest.mark.slow

DRAINS = shell("trap 'echo draining' TERM; trap 'exit 0' USR2")
SAYS_STOPPED = shell("trap 'echo stopped; exit 0' TERM")


@pytest.fixture(autouse=True)
def not_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
async def test_a_job_that_a_signal_ends_has_failed_and_is_not_restarted(lab, name):
    number = getattr(signal, f"SIG{name}")
    node = await lab.run("--max-restarts=3", *shell(f"trap 'echo got {name}; exit 0' {name}"))
    child = await node.child()
    assert os.getpgid(child) == child
    node.signal(number)
    assert await node.exit_code() == 128 + number
    assert node.out == f"up {child}\ngot {name}\n"


async def test_no_node_restarts_after_a_signal_to_one(lab):
    nodes = await lab.nodes(2, "--max-restarts=3", *IDLE)
    for node in nodes:
        await node.child()
    nodes[1].signal(signal.SIGUSR1)
    assert await exit_codes(nodes) == [128 + signal.SIGUSR1] * 2
    assert "restart 1" not in nodes[0].err


async def fail_after_a_save(lab, savers_rank, how, grace):
    """One node's child survives SIGUSR1, and then the other node's child fails."""
    line = ["--max-restarts=3", f"--grace={grace}"]
    line += shell("trap 'echo saving' USR1; trap 'echo Error: peer gone >&2; exit 7' USR2")
    saver, victim = [await lab.node(rank, 2, *line) for rank in (savers_rank, 1 - savers_rank)]
    child, _ = await victim.child(), await saver.child()
    saver.signal(signal.SIGUSR1)
    await saver.says("saving")
    os.kill(child, how)
    return saver, victim


@pytest.mark.parametrize("savers_rank", [0, 1])
@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, 137), (signal.SIGUSR2, 7)])
async def test_no_restart_follows_a_signal_whose_victim_is_noticed_first(
    lab, savers_rank, how, code
):
    saver, victim = await fail_after_a_save(lab, savers_rank, how, grace=600)
    assert await exit_codes([victim, saver]) == [code, code]
    assert f"no restart follows, since node {savers_rank} got SIGUSR1" in saver.err
    assert (saver.out.count("up"), victim.out.count("up")) == (1, 1)


@pytest.mark.parametrize("lost", [0, 1])
async def test_every_node_knows_that_a_loss_soon_after_a_signal_is_final(lab, lost):
    nodes = await lab.nodes(3, "--max-restarts=3", "--grace=600", *shell("trap 'echo saving' USR1"))
    for node in nodes:
        await node.child()
    nodes[1].signal(signal.SIGUSR1)
    await nodes[1].says("saving")
    await nodes[2].says("node 1 got SIGUSR1")
    await nodes.pop(lost).kill()
    assert await exit_codes(nodes) == [1, 1]
    for node in nodes:
        assert "no restart follows" in node.err and "restart 1" not in node.err


async def test_a_signal_rules_out_no_restart_once_its_grace_has_passed(lab):
    for node in await fail_after_a_save(lab, 1, signal.SIGKILL, grace=0):
        await node.child(2)


async def test_ctrl_c_also_ends_background_jobs_which_a_shell_makes_deaf_to_it(lab):
    deaf = "trap '' INT; sleep 600 & trap - INT; echo up $!; exec sleep 600"
    node = await lab.run("--grace=600", "sh", "-c", deaf)
    background = await node.child()
    node.signal(signal.SIGINT)
    assert await node.exit_code() == 130
    assert not alive(background)


async def test_a_child_may_survive_a_forwarded_signal(lab):
    node = await lab.run("--grace=0", *shell("trap 'echo saved' USR1; trap 'exit 0' USR2"))
    child = await node.child()
    node.signal(signal.SIGUSR1)
    await node.says("saved")
    os.kill(child, signal.SIGUSR2)
    assert await node.exit_code() == 0


async def test_a_child_behind_a_wrapper_has_its_grace_to_save(lab):
    saver = python("""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR2])
print("up", os.getpid())
signal.sigwait([signal.SIGTERM])
print("saving")
signal.sigwait([signal.SIGUSR2])
print("saved", signal.sigpending())
""")
    node = await lab.run("--grace=600", "sh", "-c", '"$@"; echo unreached', "sh", *saver)
    child = await node.child()
    node.signal(signal.SIGTERM)
    await node.says("saving")
    os.kill(child, signal.SIGUSR2)
    assert await node.exit_code() == 143
    assert node.out.endswith("saved set()\n")


async def test_a_script_behind_a_shell_that_traps_sigterm_still_gets_it(lab):
    saver = python("""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up", os.getpid())
signal.sigwait([signal.SIGTERM])
print("saved")
""")
    node = await lab.run("--grace=600", "sh", "-c", 'trap : TERM; "$@"; echo done', "sh", *saver)
    await node.child()
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert node.out.endswith("saved\ndone\n")


async def test_sigkill_follows_the_grace(lab):
    node = await lab.run("--grace=0.2", *shell("trap '' TERM"))
    await node.child()
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert "was killed by SIGKILL after we sent SIGTERM" in node.err


@pytest.mark.parametrize("mode", [[], ["--serve"]])
async def test_a_second_ctrl_c_kills_at_once(lab, mode):
    stubborn = shell("trap 'echo no' TERM INT")
    node = await lab.run("--grace=600", "--drain-timeout=600", *mode, *stubborn)
    child = await node.child()
    node.signal(signal.SIGINT)
    await node.says("no\n")
    node.signal(signal.SIGINT)
    assert await node.exit_code() == 130
    assert not alive(child)


@pytest.mark.parametrize(("mode", "code"), [([], 143), (["--serve"], 0)])
async def test_a_signal_ends_the_wait_for_assembly(lab, mode, code):
    node = await lab.node(0, 2, "--timeout=inf", *mode, *IDLE)
    await node.says("waiting for workers")
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == code


async def test_a_signal_that_keeps_coming_does_not_replace_the_exit_code(lab):
    node = await lab.run("--serve", *IDLE)
    await node.child()
    with trio.fail_after(PATIENCE):
        while node.running:
            node.signal(signal.SIGTERM)
            await trio.sleep(0.001)
    assert await node.exit_code() == 0


async def test_nohup_is_respected(lab):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    node = await lab.run("--serve", *IDLE)
    await node.child()
    node.signal(signal.SIGHUP)
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 0
    assert "got SIGTERM" in node.err


@pytest.mark.parametrize(("signalled", "number"), [([1], signal.SIGUSR1), ([0, 1], signal.SIGTERM)])
async def test_workers_are_stopped_only_after_the_leader_has_drained(lab, signalled, number):
    options = ["--serve", "--max-restarts=3", "--health-addr=127.0.0.1:0"]
    nodes = [await lab.node(0, 2, *options, *DRAINS), await lab.node(1, 2, *options, *SAYS_STOPPED)]
    children = [await node.child() for node in nodes]
    for rank in signalled:
        nodes[rank].signal(number)

    await nodes[0].says("draining\n")
    for node in nodes:
        assert await node.get("/readyz") == (503, "draining\n")
    assert alive(children[1])
    assert "stopped" not in nodes[1].out
    os.kill(children[0], signal.SIGUSR2)
    assert await exit_codes(nodes) == [0, 0]
    assert nodes[0].out.count("draining") == nodes[1].out.count("stopped") == 1


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; echo unreached', "sh"]])
async def test_a_draining_server_keeps_its_subprocesses(lab, wrapper):
    server = python("""
import os, signal, subprocess
helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("up", os.getpid())
signal.sigwait([signal.SIGTERM])
print(helper.communicate("the last answer")[0])
""")
    node = await lab.run("--serve", *wrapper, *server)
    await node.child()
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 0
    assert node.out.endswith("the last answer\n")


async def test_under_slurm_a_drain_signal_sent_to_every_process_spares_the_children(lab):
    node = await lab.run("--serve", *SAYS_STOPPED, env={"SLURM_STEP_ID": "0"})
    child = await node.child()
    for pid in child, parent(child), node.pid:
        os.kill(pid, signal.SIGUSR1)
    assert await node.exit_code() == 0
    assert node.out.endswith("stopped\n")


def by_role(leader, worker):
    return ["sh", "-c", f"if [ $RANK = 0 ]; then {leader[2]}\nelse {worker[2]}\nfi"]


async def test_a_drain_that_overruns_fails_without_a_restart(lab):
    options = ["--local", "--nnodes=2", "--serve", "--drain-timeout=0.1", "--max-restarts=3"]
    node = await lab.run(*options, *by_role(shell("trap '' TERM"), SAYS_STOPPED))
    await node.child(2)
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 1
    assert "did not complete within --drain-timeout 0.1" in node.last_words()
    assert node.out.count("up ") == 2
    assert "[1] stopped" in node.out


async def test_a_worker_that_crashes_in_mid_drain_fails_it(lab):
    node = await lab.run("--local", "--nnodes=2", "--serve", "--grace=0", *by_role(DRAINS, IDLE))
    await node.child(2)
    node.signal(signal.SIGTERM)
    await node.says(r"\[0\] draining")
    os.kill(int(await node.says(r"\[1\] up (\d+)")), signal.SIGKILL)
    assert await node.exit_code() == 137


async def test_a_server_goes_on_for_the_drain_delay_while_no_node_is_ready(lab):
    options = ["--serve", "--drain-delay=600", "--health-addr=127.0.0.1:0"]
    leader, worker = await lab.nodes(2, *options, *DRAINS)
    child = await leader.child()
    await worker.says("every node is ready")
    worker.signal(signal.SIGTERM)
    await leader.says("serving for --drain-delay 600 more")
    for node in leader, worker:
        assert await node.get("/readyz") == (503, "draining\n")
        assert (await node.status())["not_ready"] == "the replica is draining"
    assert "draining" not in leader.out

    os.kill(child, signal.SIGUSR2)  # vLLM, too, exits with 0 when it has lost a worker.
    await worker.says("exited with code 0, though nobody asked it to stop")


@pytest.mark.parametrize(
    "wrapper", [[], ["sh", "-c", 'trap : TERM; "$@" & wait; kill $!; wait $!', "-"]]
)
async def test_a_sigkill_during_the_drain_is_a_failure_whoever_sent_it(lab, wrapper):
    nodes = await lab.nodes(2, "--serve", *wrapper, *shell("trap 'kill -KILL $$' TERM"))
    await nodes[0].child()
    nodes[1].signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [137, 137]


async def test_a_server_may_turn_our_sigterm_into_a_sigint(lab):
    node = await lab.run("--serve", *shell("trap 'exit 130' TERM"))
    await node.child()
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 0
    assert "after we sent SIGTERM; some engines end a drain so" in node.err


async def test_a_server_that_is_killed_during_the_drain_delay_has_failed(lab):
    node = await lab.run("--serve", "--drain-delay=600", *DRAINS)
    child = await node.child()
    await node.says("every node is ready")
    node.signal(signal.SIGTERM)
    await node.says("serving for --drain-delay")
    os.kill(child, signal.SIGKILL)
    assert await node.exit_code() == 137


async def test_the_drain_waits_for_a_server_whose_wrapper_died_at_once(lab):
    options = ["--serve", "--health-addr=127.0.0.1:0", "--grace=0"]
    node = await lab.run(*options, "sh", "-c", '"$@"; echo unreached', "sh", *DRAINS)
    server = await node.child()
    node.signal(signal.SIGTERM)
    await node.says("draining\n")

    async def wrapper_is_dead():
        return (await node.status())["children"][0]["returncode"] == -signal.SIGTERM

    await eventually(wrapper_is_dead)
    assert await node.get("/readyz") == (503, "draining\n")
    os.killpg(os.getpgid(server), signal.SIGKILL)
    assert await node.exit_code() == 0


async def test_a_signalled_worker_does_not_wait_for_a_frozen_leader(lab):
    leader, worker = await lab.nodes(2, "--max-restarts=1", "--silence-timeout=600", *IDLE)
    await worker.child()
    leader.signal(signal.SIGSTOP)
    worker.signal(signal.SIGTERM)
    assert await worker.exit_code() == 143
    assert "the launcher got SIGTERM" in worker.last_words()
    assert "restart 1" not in worker.err
    leader.signal(signal.SIGCONT)
    assert await leader.exit_code() == 143
    assert "restart 1" not in leader.err


async def test_a_signal_in_the_last_attempt_is_not_blamed_on_the_budget(lab):
    second_time = shell("[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 3")
    nodes = await lab.nodes(2, "--max-restarts=1", *second_time)
    await nodes[1].child()
    nodes[1].signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [143, 143]
    assert not any("giving up" in node.err for node in nodes)


@contextlib.asynccontextmanager
async def signalled_just_after_assembly(lab, *numbers, command=IDLE):
    """The test is rank 1. The launcher starts no child until it has joined some collectives."""
    node = await lab.node(0, 2, "--health-addr=127.0.0.1:0", *command)
    config = {"--serve": False, "--max-restarts": 0, MAX_RESTARTS_KEY: 0, **VERSION_CONFIG}
    async with open_replica(lab.addr, rank=1, nnodes=2, attempt=1, config=config) as replica:
        for number in numbers:
            node.signal(number)
            for _ in range(2):  # It has had the signal once it has answered these, or has gone.
                with contextlib.suppress(OSError, trio.BrokenResourceError, IndexError):
                    await node.get("/livez")
        yield replica


async def test_two_ctrl_cs_just_after_assembly_are_no_success(lab):
    with pytest.raises(RankLost):
        async with signalled_just_after_assembly(lab, signal.SIGINT, signal.SIGINT):
            await trio.sleep(PATIENCE)
    assert await lab.processes[0].exit_code() == 130


async def test_a_signal_just_after_assembly_does_not_hide_the_next(lab):
    with pytest.raises(RankLost, match="the launcher got SIGTERM"):
        async with signalled_just_after_assembly(lab, signal.SIGUSR1, signal.SIGTERM) as replica:
            await replica.all_gather([0, []])  # Its part in the handover.
            await trio.sleep(PATIENCE)
    assert await lab.processes[0].exit_code() == 143


async def test_a_signal_to_save_spares_a_child_that_is_yet_to_start(lab):
    slow_starter = shell("sleep 0.3")
    async with signalled_just_after_assembly(lab, signal.SIGUSR1, command=slow_starter) as replica:
        await replica.all_gather([0, []])  # Its part in the handover.
        await replica.all_gather([0, -1])  # It knows of no earlier attempt.
        await replica.all_gather([1, None])  # Its part in the placement.
        assert alive(await lab.processes[0].child())
        replica.shutdown()
