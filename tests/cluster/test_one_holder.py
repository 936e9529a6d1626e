"""A node that is cut off goes on saving. Its RANK starts elsewhere only once that is over."""

import os
import signal

import pytest
import trio

from tests.commands.launcher.harness import python

pytestmark = pytest.mark.cluster

# Each child holds its RANK's lock until it exits. The one that is to be cut off is slow to save.
CHILD = python("""
import fcntl, os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
lock = open("rank-" + os.environ["RANK"], "w")
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print("RANK", os.environ["RANK"], "is alone, up", os.getpid())
except BlockingIOError:
    print("RANK", os.environ["RANK"], "is doubled, up", os.getpid())
if signal.sigwait([signal.SIGTERM, signal.SIGUSR1]) == signal.SIGUSR1:
    raise SystemExit(3)
if os.environ.get("SLOW"):
    time.sleep(4)
    print("saved")
""")
HOLDER = r"RANK (\d) is (\w+)"


@pytest.fixture
def start(lab, tmp_path):
    async def start(host, rank, *, silence=2, grace=5, slow=False):
        line = ["--addr=node0", f"--rank={rank}", "--nnodes=2", "--max-restarts=1"]
        line += [f"--silence-timeout={silence}", f"--grace={grace}", *CHILD]
        return await lab.spawn(
            host.launcher(*line), cwd=tmp_path, env={"SLOW": "1"} if slow else {}
        )

    return start


def cut(network, host, others, how):
    if how == "both ways":
        network.unplug(host)
    elif how == "inwards":
        host.drop_incoming("meta l4proto tcp")
    elif how == "outwards":
        for other in others:
            other.drop_incoming(f"ip saddr {host.ip}")
    else:
        rule = "type filter hook input priority 0; meta l4proto tcp tcp flags != rst"
        table = f"table inet faults {{\nchain input {{ {rule} reject with tcp reset; }}\n}}\n"
        host.run("nft", "-f", "-", input=table)


@pytest.mark.parametrize("how", ["both ways", "inwards", "outwards", "by resets"])
async def test_a_spare_waits_for_a_worker_that_is_cut_off(network, start, how):
    hosts = network.add_hosts(3)
    leader, old = await start(hosts[0], "auto"), await start(hosts[1], "auto", slow=True)
    await leader.child(), await old.child()
    spare = await start(hosts[2], "auto")
    await spare.says("standing by")
    cut(network, hosts[1], hosts[::2], how)
    assert await spare.says(HOLDER) == ("1", "alone")
    await old.says("saved")


@pytest.mark.parametrize("how", ["both ways", "inwards", "outwards"])
async def test_a_new_leader_waits_for_the_one_that_is_cut_off(network, start, how):
    hosts = network.add_hosts(3)
    old, worker = await start(hosts[0], 0, slow=True), await start(hosts[1], 1)
    await old.child(), await worker.child()
    new = await start(hosts[2], 0)
    hosts[1].set_names({"node0": hosts[2].ip})
    cut(network, hosts[0], hosts[1:], how)
    assert await new.says(HOLDER) == ("0", "alone")
    await old.says("saved")


async def test_a_spare_may_be_the_only_one_who_knows_of_the_old_leader(network, start):
    hosts = network.add_hosts(4)
    old, worker = await start(hosts[0], 0, slow=True), await start(hosts[1], 1)
    await old.child(), await worker.child()
    spare = await start(hosts[2], "auto")
    await spare.says("standing by")
    hosts[2].set_names({"node0": hosts[3].ip})
    new = await start(hosts[3], 0, grace=0)
    await trio.sleep(15)  # After this, the new leader no longer keeps a seat for a survivor.
    network.unplug(hosts[0])
    await worker.kill()
    assert await new.says(HOLDER) == ("0", "alone")
    await old.says("saved")


async def test_a_replacement_waits_even_if_another_failure_came_before_the_silence(network, start):
    hosts = network.add_hosts(3)
    leader, old = (
        await start(hosts[0], 0, silence=4),
        await start(hosts[1], 1, silence=4, slow=True),
    )
    child, _ = await leader.child(), await old.child()
    network.unplug(hosts[1])
    os.kill(child, signal.SIGUSR1)
    await leader.says("first failure: .* exited with code 3")
    replacement = await start(hosts[2], 1, silence=4)
    assert await replacement.says(HOLDER) == ("1", "alone")
    await old.says("saved")
