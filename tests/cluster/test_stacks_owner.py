"""Who may read `/stacks`, with real users, namespaces and hosts."""

import sys

import pytest

from tests.commands.launcher.harness import IDLE
from tests.commands.launcher.test_health_privacy import get_stacks, port_once_running

pytestmark = pytest.mark.cluster

OWNER, STRANGER = 54321, 54322
ADVICE = "trio-replica status --stacks"
LAUNCHER = [sys.executable, "-m", "trio_replica", "run"]
# The capability lets that user read a Python that is in root's home.
AS_OWNER = [
    *("setpriv", f"--reuid={OWNER}", f"--regid={OWNER}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


@pytest.mark.parametrize(
    ("listen", "dial"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("[::1]", "::1")],
)
async def test_only_the_jobs_user_and_root_get_the_stacks(network, lab, listen, dial):
    host = network.add_host("node0")
    node = await lab.spawn(host.command(*AS_OWNER, *LAUNCHER, f"--health-addr={listen}:0", *IDLE))
    port = await port_once_running(node)
    for uid in OWNER, 0:
        status, text = await get_stacks(lab, dial, port, uid, host.command)
        assert status == 200 and "RANK 0" in text
    status, text = await get_stacks(lab, dial, port, STRANGER, host.command)
    assert (status, text) == (403, "/stacks is only for the job's own user, and root\n")


async def test_another_hosts_root_is_refused_where_a_port_is_forwarded_to_loopback(network, lab):
    host, other = network.add_hosts(2)
    host.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet")
    chain = "type nat hook prerouting priority -100; iifname eth0 dnat to 127.0.0.1;"
    host.run("nft", "-f", "-", input=f"table ip forward {{\nchain inward {{ {chain} }}\n}}\n")
    port = await port_once_running(
        await lab.spawn(host.launcher("--health-addr=127.0.0.1:0", *IDLE))
    )
    status, text = await get_stacks(lab, host.ip, port, 0, other.command)
    assert status == 403 and ADVICE in text


async def test_users_whom_a_namespace_shows_as_nobody_are_not_taken_for_one_user(network, lab):
    host = network.add_host("node0")
    command = host.command("unshare", "--user", *LAUNCHER, "--health-addr=127.0.0.1:0", *IDLE)
    port = await port_once_running(await lab.spawn(command))
    status, text = await get_stacks(lab, "127.0.0.1", port, STRANGER, host.command)
    assert status == 403 and ADVICE in text
