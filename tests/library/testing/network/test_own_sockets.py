"""Users' own sockets and lookups: between machines, under faults, and from the test's body."""

import contextlib
import errno
import select
import socket
import time
import weakref
from socket import gethostname

import pytest
import trio

from tests.library.testing.garbage import run_and_collect
from trio_replica import BindError, LeaderUnreachable, open_child, open_replica, query_status
from trio_replica.testing import NodeCrashed, SimulationError, open_simulation, run


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(monkeypatch):
    """Should the simulation let something through, the test fails before it is sent."""
    connect, getaddrinfo = socket.socket.connect, socket.getaddrinfo

    def connect_to_loopback(sock, address):
        assert address[0] == "127.0.0.1"
        return connect(sock, address)

    def look_up_locally(host, port, family=0, type=0, proto=0, flags=0):
        assert flags & socket.AI_NUMERICHOST or host == "127.0.0.1" or gethostname()[:4] == "node"
        return getaddrinfo(host, port, family, type, proto, flags)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", look_up_locally)


async def echo(stream):
    try:
        async for data in stream:
            await stream.send_all(data)
    except trio.BrokenResourceError:
        pass


async def echo_server(host=None):
    await trio.serve_tcp(echo, 8000, host=host)


async def start_server(sim, *args):
    node = sim.start(0, echo_server, *args)
    await trio.sleep(0.1)
    return node


async def say(stream, words=b"hello"):
    await stream.send_all(words)
    heard = b""
    while len(heard) < len(words) and (data := await stream.receive_some()):
        heard += data
    return heard


async def call(host="node0", words=b"hello"):
    async with await trio.open_tcp_stream(host, 8000) as stream:
        return await say(stream, words)


async def why_no_call(host="node0"):
    with pytest.raises(OSError, match="all attempts") as caught:
        await call(host)
    return caught.value.__cause__.exceptions[0].errno


async def replica_for_ever():
    async with open_replica(secret="a secret of some length"):
        await trio.sleep_forever()


async def test_nodes_call_each_other_by_name_or_address(autojump_clock):
    async with open_simulation(2) as sim:
        await start_server(sim)
        for host in "node0", "NODE0.", "10.0.0.1":
            assert await sim.start(1, call, host).wait() == b"hello"
        assert await sim.start(1, why_no_call, "localhost").wait() == errno.ECONNREFUSED
        assert await sim.start(1, why_no_call, "10.9.9.9").wait() == errno.ETIMEDOUT


async def test_a_listener_on_loopback_is_out_of_other_machines_reach(autojump_clock):
    async with open_simulation(2) as sim:
        await start_server(sim, "localhost")
        assert await sim.start(1, why_no_call).wait() == errno.ECONNREFUSED


async def test_a_childs_port_is_its_machines_and_dies_with_it(autojump_clock):
    async def launcher():
        async with open_child(["engine"]):
            await trio.sleep(1)
            assert await call("localhost") == b"hello"
            with pytest.raises(OSError, match="in use"):
                await echo_server()
        return await why_no_call("localhost")

    async with open_simulation(1) as sim:
        sim.program("engine", lambda process: echo_server())
        assert await sim.start(0, launcher).wait() == errno.ECONNREFUSED


async def test_the_library_and_the_user_share_ports_and_reach_each_other(autojump_clock):
    async def squatter():
        [listener] = await trio.open_tcp_listeners(29600, host="0.0.0.0")
        with pytest.raises(BindError, match="in use"):
            await replica_for_ever()
        return await (await listener.accept()).receive_some(1)

    async with open_simulation(2) as sim:
        node = sim.start(0, squatter)
        sim.start(1, replica_for_ever)
        assert await node.wait() == b"{"


async def test_a_crash_ends_connections_and_the_dead_see_no_error(autojump_clock):
    seen = []

    async def read(stream):
        try:
            await stream.receive_some()
        except Exception as error:
            seen.append(error)

    async with open_simulation(1) as sim:
        server = sim.start(0, trio.serve_tcp, read, 8000)
        await trio.sleep(1)
        stream = await trio.open_tcp_stream("node0", 8000)
        await trio.sleep(1)
        server.crash()
        assert await stream.receive_some() == b""
        with pytest.raises(NodeCrashed) as caught:
            await server.wait()
        assert (seen, caught.value.__cause__) == ([], None)
        await start_server(sim)
        assert await call() == b"hello"


@pytest.mark.parametrize(
    ("options", "words", "seconds"),
    [
        ({}, b"", None),
        ({}, b"anyone?", 924.6),
        ({"TCP_USER_TIMEOUT": 5000}, b"anyone?", 5),
        ({"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}, b"", 16),
    ],
)
async def test_when_a_machine_without_power_is_given_up(autojump_clock, options, words, seconds):
    if not all(hasattr(socket, name) for name in options):
        pytest.skip("these are Linux's options")
    async with open_simulation(1) as sim:
        server = await start_server(sim)
        stream = await trio.open_tcp_stream("node0", 8000)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, "TCP_KEEPIDLE" in options)
        for name, value in options.items():
            stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        await say(stream)
        server.power_off()
        began = trio.current_time()
        await stream.send_all(words)
        with trio.move_on_after(3000), pytest.raises(trio.BrokenResourceError, match="timed out"):
            await stream.receive_some()
        assert trio.current_time() - began == pytest.approx(seconds or 3000)


@pytest.mark.parametrize("keepalive", [False, True])
async def test_a_machine_that_has_rebooted_resets_old_connections(autojump_clock, keepalive):
    async with open_simulation(1, max_time=8000) as sim:
        server = await start_server(sim)
        stream = await trio.open_tcp_stream("node0", 8000)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, keepalive)
        await say(stream)
        server.power_off()
        await start_server(sim)
        await stream.send_all(b"" if keepalive else b"hello")
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await stream.receive_some()


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="this is Linux's option")
@pytest.mark.parametrize(("off_for", "seconds"), [(4, 10), (30, 30)])
async def test_keepalive_finds_a_reboot_counting_from_the_power_cut(
    autojump_clock, off_for, seconds
):
    async with open_simulation(1, latency=0) as sim:
        server = await start_server(sim)
        stream = await trio.open_tcp_stream("node0", 8000)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        await say(stream)
        server.power_off()
        began = trio.current_time()
        await trio.sleep(off_for)
        sim.start(0, trio.sleep_forever)
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await stream.receive_some()
        assert trio.current_time() - began == pytest.approx(seconds)


async def test_a_frozen_server_still_takes_connections(autojump_clock):
    async with open_simulation(1) as sim:
        (await start_server(sim)).freeze(30)
        stream = await trio.open_tcp_stream("node0", 8000)
        assert trio.current_time() < 1
        assert await say(stream) == b"hello"
        assert trio.current_time() > 30


async def test_partitions_and_slow_links_apply(autojump_clock):
    async with open_simulation(2, latency=0) as sim:
        await start_server(sim)
        sim.partition([0], [1])
        client = sim.start(1, call)
        await trio.sleep(5)
        sim.heal()
        assert await client.wait() == b"hello"
        assert trio.current_time() == pytest.approx(0.1 + 1 + 2 + 4)
        sim.slow([0], [1], bytes_per_second=100)
        await sim.start(1, call, "node0", bytes(500)).wait()
        assert trio.current_time() > 12


async def test_a_name_can_move_or_fail(autojump_clock):
    async with open_simulation(2, latency=0) as sim:
        await start_server(sim)
        sim.dns("engine", 0, delay=5)
        assert await sim.start(1, call, "engine").wait() == b"hello"
        assert trio.current_time() == pytest.approx(5.1)
        sim.dns("engine", None)
        for name, code in ("engine", socket.EAI_AGAIN), ("nobody", socket.EAI_NONAME):
            with pytest.raises(socket.gaierror) as caught:
                await sim.start(1, call, name).wait()
            assert caught.value.errno == code


def test_a_socket_in_a_nodes_traceback_does_not_keep_the_simulation_alive():
    async def main():
        sock = socket.socket()
        sockets.add(sock)
        raise KeyError

    async def story():
        async with open_simulation(1) as sim:
            with contextlib.suppress(KeyError):
                await sim.start(0, main).wait()
            assert sockets

    sockets = weakref.WeakSet()
    run_and_collect(story)
    assert not sockets


async def test_a_node_knows_its_own_name_and_its_neighbours(autojump_clock):
    async def node():
        assert socket.gethostname() == trio.socket.gethostname() == gethostname() == "node1"
        assert socket.getfqdn() == "node1"
        assert socket.gethostbyname("node0") == "10.0.0.1"
        assert socket.gethostbyaddr("10.0.0.1") == ("node0", [], ["10.0.0.1"])
        found = socket.getaddrinfo("node0", 80, type=socket.SOCK_STREAM)
        assert found == [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("10.0.0.1", 80))]
        assert await trio.socket.getaddrinfo("node0", 80, type=socket.SOCK_STREAM) == found
        assert await trio.socket.getnameinfo(("10.0.0.1", 9), socket.NI_NUMERICSERV) == (
            "node0",
            "9",
        )
        with pytest.raises(socket.gaierror, match="simulated"):
            socket.gethostbyname("nobody")

    before = gethostname, socket.gethostname, trio.socket.from_stdlib_socket, gethostname()
    async with open_simulation(2) as sim:
        await sim.start(1, node).wait()
        assert gethostname() == before[-1]
    assert before == (gethostname, socket.gethostname, trio.socket.from_stdlib_socket, before[-1])


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_slow_lookup_of_the_standard_library_blocks_its_thread(autojump_clock, in_thread):
    async def look_up():
        if in_thread:
            assert await trio.to_thread.run_sync(socket.gethostbyname, "engine") == "10.0.0.1"
        else:
            assert socket.gethostbyname("engine") == "10.0.0.1"

    async def node():
        assert gethostname() == "node0"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(look_up)
            await trio.sleep_until(1)
            return trio.current_time()

    async with open_simulation(1) as sim:
        sim.dns("engine", 0, delay=30)
        assert await sim.start(0, node).wait() == (1 if in_thread else 30)
        assert round(trio.current_time()) == 30


async def test_a_write_after_a_blocking_call_waits_for_it(autojump_clock):
    async def node():
        stream = await trio.open_tcp_stream("node0", 8000)
        sim.partition([0], [1])
        time.sleep(100)  # noqa: ASYNC251
        with pytest.raises(trio.BrokenResourceError, match="timed out"):
            await say(stream)

    async with open_simulation(2, latency=0) as sim:
        await start_server(sim)
        await sim.start(1, node).wait()
        assert trio.current_time() == pytest.approx(0.1 + 100 + 924.6)


async def test_a_plain_socket_that_is_dropped_frees_its_port(autojump_clock):
    async def node():
        socket.socket().bind(("", 8000))
        await trio.open_tcp_listeners(8000)

    async with open_simulation(1) as sim:
        await sim.start(0, node).wait()


@pytest.mark.parametrize(
    ("escape", "complaint"),
    [
        (lambda: trio.socket.socket(type=socket.SOCK_DGRAM), "UDP"),
        (lambda: socket.socket(type=socket.SOCK_DGRAM), "UDP"),
        (lambda: trio.socket.socket(socket.AF_UNIX), "Unix"),
        (lambda: trio.socket.socket().fileno(), "file descriptor"),
        (lambda: select.select([socket.socket()], [], [], 0), "file descriptor"),
        (lambda: socket.create_connection(("localhost", 80)), r"connect\(\) on a blocking"),
        (lambda: socket.create_server(("", 80)).accept(), r"accept\(\) on a blocking"),
        (lambda: trio.socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_DEBUG, 1), "option"),
    ],
)
async def test_what_is_not_simulated_fails_even_if_caught(autojump_clock, escape, complaint):
    async def node():
        try:
            await escape()
        except Exception:
            await trio.sleep_forever()

    with pytest.raises(SimulationError, match=f"rank 0 .*{complaint}"):
        async with open_simulation(1) as sim:
            await sim.start(0, node).wait()


def test_traffic_is_traced_briefly_as_text_and_follows_the_seed():
    async def story():
        async with open_simulation(2) as sim:
            await start_server(sim)
            await sim.start(1, call, "node0", b"\x1b[2J\xff\n" * 10_000).wait()
            return sim.trace

    trace = run(story, seed=3)
    assert trace == run(story, seed=3)
    [sent] = [entry.text for entry in trace if (entry.kind, entry.host) == ("send", "node1")]
    assert sent.isprintable() and len(sent) < 1000 and sent.endswith("(60000 bytes in all)")


def test_the_body_asks_the_simulated_leader():
    async def story():
        async with open_simulation(2) as sim:
            sim.start(0, replica_for_ever)
            await trio.sleep(1)
            for name in "node0", "10.0.0.1:29600":
                assert (await query_status(name, secret="a secret of some length")).missing == (1,)
            sim.partition(["test"], [0])
            with pytest.raises(LeaderUnreachable, match="no answer"):
                await query_status("node0")
            return sim.trace

    assert run(story, seed=1) == run(story, seed=1)


async def test_the_bodys_raw_socket_reaches_a_node_until_the_end(autojump_clock):
    async with open_simulation(1) as sim:
        await start_server(sim)
        sock = trio.socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await sock.connect(("10.0.0.1", 8000))
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        stream = trio.SocketStream(sock)
        assert await say(stream) == b"hello"
    with pytest.raises(trio.BrokenResourceError):
        await stream.receive_some()


async def test_the_bodys_loopback_is_real(autojump_clock):
    async with open_simulation(1, max_time=float("inf")):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with listener:
            with socket.create_connection(listener.socket.getsockname()) as client:
                client.sendall(b"real")
                async with await listener.accept() as server:
                    assert await server.receive_some() == b"real"
            async with await trio.open_tcp_stream(*listener.socket.getsockname()) as stream:
                assert stream.socket.fileno() >= 0


async def test_the_users_hooks_work_outside_nodes_and_come_back(autojump_clock):
    class Hooks:
        async def getaddrinfo(self, host, *_):
            return host

        def socket(self, *_):
            raise LookupError("the user's factory")

    hooks = Hooks()
    trio.socket.set_custom_hostname_resolver(hooks)
    trio.socket.set_custom_socket_factory(hooks)
    async with open_simulation(2) as sim:
        async with open_simulation(1):
            await start_server(sim)
        assert await sim.start(1, call).wait() == b"hello"
        assert await trio.socket.getaddrinfo("elsewhere", 80) == b"elsewhere"
        with pytest.raises(LookupError):
            trio.socket.socket()
    assert trio.socket.set_custom_hostname_resolver(None) is hooks
    assert trio.socket.set_custom_socket_factory(None) is hooks
