"""An address that names several hosts makes each of them lead, and each of them says so."""

import math
import socket

import pytest
import trio

from tests.library.helpers.story import Rank, seeded, simulate
from trio_replica import AssemblyTimeout
from trio_replica._util.hosts import find_other_hosts, has_address
from trio_replica.testing._network import names
from trio_replica_commands.wording import describe_error

pytestmark = seeded

CURE = "Give an address that names one host"


@pytest.fixture
def service(monkeypatch):
    """A list of hosts and addresses, all of which the name `pods` resolves to."""
    members = []
    resolve = names.resolve

    async def resolve_all(process, name):
        if name != "pods":
            return await resolve(process, name)
        if not members:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return [ip for member in list(members) for ip in await resolve(process, member)]

    monkeypatch.setattr(names, "resolve", resolve_all)
    return members


def pod(sim, host, **settings):
    return Rank(sim, 0, host=host, rank="auto", addr="pods", **settings)


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if getattr(r, "event", "") == "other_leaders"]


async def test_each_leader_warns_soon_and_once(autojump_clock, service, caplog):
    service += "abc"
    async with simulate(3) as sim:
        for host in service:
            pod(sim, host, timeout=math.inf)
        await trio.sleep(2)
        assert len(warnings(caplog)) == 3
        await trio.sleep(60)
    assert [CURE in text for text in warnings(caplog)] == [True] * 3


async def test_the_timeout_names_the_cause_on_leaders_and_workers(autojump_clock, service):
    service += "ab"
    async with simulate(3) as sim:
        for node in [pod(sim, host, timeout=10) for host in "abc"]:
            error = await node.raises(AssemblyTimeout)
            assert error.notes[0].startswith("pods seems to name more than one host")
            assert CURE in str(error) and CURE in describe_error(error)


@pytest.mark.parametrize("later", ["ab", "b"])
async def test_a_host_that_the_name_gains_later_is_noticed(autojump_clock, service, caplog, later):
    service += "a"
    async with simulate(2) as sim:
        leader = pod(sim, "a", timeout=60)
        await trio.sleep(10)
        service.clear()  # A lookup that fails ends nothing.
        await trio.sleep(10)
        assert not warnings(caplog)
        service += later
        pod(sim, "b")
        await trio.sleep(6)
        assert warnings(caplog)
        assert CURE in str(await leader.raises(AssemblyTimeout))


@pytest.mark.parametrize(("delay", "count"), [(0, 0), (30, 1)])
async def test_a_job_forms_although_its_name_has_a_foreign_address(
    autojump_clock, service, caplog, delay, count
):
    service += ["a", "192.0.2.9"]
    async with simulate(2) as sim:
        leader = pod(sim, "a")
        await trio.sleep(delay)
        worker = pod(sim, "b")
        await trio.sleep(60)
        assert (leader.replica.rank, worker.replica.rank) == (0, 1)
    assert len(warnings(caplog)) == count


@pytest.mark.parametrize(
    ("addresses", "others"),
    [
        (["192.0.2.1", "192.0.2.2"], []),
        (["192.0.2.1", "2001:db8::1"], []),
        (["192.0.2.1", "2001:db8::9"], []),
        (["2001:db8::1", "fe80::1"], []),
        (["192.0.2.9", "192.0.2.1", "192.0.2.9"], ["192.0.2.9"]),
        (["192.0.2.1", "2001:db8::1", "2001:db8::9"], ["2001:db8::9"]),
        (["2001:db8::9"], ["2001:db8::9"]),
    ],
)
async def test_one_host_may_have_many_addresses(monkeypatch, addresses, others):
    async def getaddrinfo(host, port, type):
        families = [socket.AF_INET6 if ":" in ip else socket.AF_INET for ip in addresses]
        return [(f, type, 0, "", (ip, port)) for f, ip in zip(families, addresses, strict=True)]

    def is_ours(family, address):
        return address[0] in ("192.0.2.1", "192.0.2.2", "2001:db8::1")

    monkeypatch.setattr(trio.socket, "getaddrinfo", getaddrinfo)
    assert await find_other_hosts("pods", is_ours) == others


async def test_the_real_localhost_is_one_host():
    assert await find_other_hosts("localhost", has_address) == []
