"""The simulated network against what TCP does on Linux."""

import contextlib
import errno
import socket

import pytest
import trio

from trio_replica._net.seam import simulated_network
from trio_replica.testing import open_simulation
from trio_replica.testing._network.connection import WINDOW


async def start_idle(sim, rank):
    """Start a node that does nothing, so that the test can use its network."""
    networks = []

    async def idle():
        networks.append(simulated_network.get())
        await trio.sleep_forever()

    node = sim.start(rank, idle)
    await trio.testing.wait_all_tasks_blocked()
    return node, networks[0]


@contextlib.asynccontextmanager
async def connected(latency=1):
    async with open_simulation(2, latency=latency) as sim:
        leader, server_side = await start_idle(sim, 0)
        _, client_side = await start_idle(sim, 1)
        listener = server_side.listen("", 80, 1)
        client = await client_side.dial("node0", 80)
        await listener.wait_acceptable()
        yield sim, leader, listener.accept_nowait(), client


async def receive(connection, size=None):
    """Exactly `size` bytes, or all until the end."""
    received = b""
    while len(received) != size:
        await connection.wait_readable()
        if not (data := connection.receive_nowait()):
            break
        received += data
    return received


@contextlib.contextmanager
def taking(seconds):
    start = trio.current_time()
    yield
    assert trio.current_time() - start == pytest.approx(seconds)


async def test_bytes_take_the_latency(autojump_clock):
    async with connected(latency=1) as (_, _, server, client):
        assert trio.current_time() == 3  # the three legs of the handshake
        assert (client.peer_host, server.peer_host) == (server.local_host, client.local_host)
        with taking(1):
            client.send_nowait(b"hello")
            assert server.receive_nowait() is None
            assert await receive(server, 5) == b"hello"


@pytest.mark.replica_seeds(5)
async def test_bytes_stay_in_order_but_are_split_anywhere(autojump_clock):
    async with connected(latency=(0.001, 1)) as (_, _, server, client):
        sent, chunks = b"", []
        for number in range(300):
            sent += (line := b"%09d\n" % number)
            client.send_nowait(line)
            await trio.sleep(0.3)
            while chunk := server.receive_nowait():
                chunks.append(chunk)
        client.send_eof()
        assert b"".join(chunks) + await receive(server) == sent
        assert any(not chunk.endswith(b"\n") for chunk in chunks)


async def test_a_peer_that_does_not_read_pushes_back(autojump_clock):
    async with connected() as (_, _, server, client):
        assert client.send_nowait(bytes(WINDOW + 1)) == WINDOW
        with trio.move_on_after(100) as blocked:
            await client.wait_writable()
        assert blocked.cancelled_caught
        assert client.send_nowait(b"x") == 0
        room = len(server.receive_nowait())
        await client.wait_writable()
        assert client.send_nowait(bytes(WINDOW)) == room


async def test_dials_and_binds_fail_as_real_ones_do(autojump_clock):
    async with open_simulation(2) as sim:
        leader, network = await start_idle(sim, 0)
        _, other = await start_idle(sim, 1)
        with pytest.raises(ConnectionRefusedError):
            await other.dial("node0", 80)
        with pytest.raises(socket.gaierror):
            await other.dial("elsewhere", 80)
        with pytest.raises(OSError, match="assign requested address"):
            network.listen("10.9.9.9", 80, 1)

        listener = network.listen("127.0.0.1", 0, 1)
        with pytest.raises(OSError, match="in use"):
            network.listen("", listener.port, 1)
        with pytest.raises(ConnectionRefusedError):
            await other.dial("node0", listener.port)
        assert (await network.dial("localhost", listener.port)).peer_host == "127.0.0.1"

        leader.power_off()
        with pytest.raises(TimeoutError):
            await other.dial("node0", 80)


async def test_a_closed_listener_resets_those_not_yet_accepted(autojump_clock):
    async with open_simulation(1, latency=1) as sim:
        _, network = await start_idle(sim, 0)
        listener = network.listen("", 80, 1)
        queued, still_shaking_hands = [await network.dial("node0", 80) for _ in range(2)]
        listener.close()
        for client in queued, still_shaking_hands:
            with pytest.raises(ConnectionResetError):
                await receive(client)
        with pytest.raises(trio.ClosedResourceError):
            await listener.wait_acceptable()
        network.listen("", 80, 1)


async def test_a_crash_ends_the_stream_after_what_was_sent(autojump_clock):
    async with connected() as (_, leader, server, client):
        server.send_nowait(b"last words")
        leader.crash()
        with pytest.raises(OSError):
            server.send_nowait(b"goodbye")
        assert await receive(client) == b"last words"
        client.send_nowait(b"anyone?")
        await trio.sleep(3)
        with pytest.raises(BrokenPipeError):
            client.send_nowait(b"anyone?")


async def test_closing_with_unread_bytes_resets_but_what_arrived_stays_readable(autojump_clock):
    async with connected() as (_, _, server, client):
        client.send_nowait(b"unread")
        await trio.sleep(2)
        server.send_nowait(b"verdict")
        server.close()
        await trio.sleep(2)
        assert await receive(client, 7) == b"verdict"
        with pytest.raises(ConnectionResetError):
            client.receive_nowait()
        assert client.receive_nowait() == b""


async def test_closing_wakes_a_waiter(autojump_clock, nursery):
    async with connected() as (_, _, _, client):

        async def close_soon():
            await trio.sleep(1)
            client.close()

        nursery.start_soon(close_soon)
        with taking(1), pytest.raises(trio.ClosedResourceError):
            await client.wait_readable()


async def test_a_power_cut_is_silent_until_the_reboot_answers_with_a_reset(autojump_clock):
    async with connected() as (sim, leader, _, client):
        leader.power_off()
        client.send_nowait(b"anyone?")
        await trio.sleep(1000)
        assert client.receive_nowait() is None
        await start_idle(sim, 0)
        with taking(2), pytest.raises(ConnectionResetError):
            await receive(client)


async def test_an_idle_connection_stays_half_open_across_a_reboot(autojump_clock):
    async with connected() as (sim, leader, _, client):
        leader.power_off()
        await start_idle(sim, 0)
        await trio.sleep(1000)
        assert client.receive_nowait() is None
        client.watch_host(10)
        with taking(2), pytest.raises(ConnectionResetError):
            await receive(client)


@pytest.mark.parametrize("one_way", [False, True])
async def test_a_partition_holds_bytes_until_it_heals(autojump_clock, one_way):
    async with connected() as (sim, _, server, client):
        client.send_nowait(b"in flight, ")
        sim.partition([1], [0], one_way=one_way)
        await trio.sleep(50)
        client.send_nowait(b"later")
        client.send_eof()
        server.send_nowait(b"!")
        await trio.sleep(50)
        assert server.receive_nowait() is None
        assert client.receive_nowait() == (b"!" if one_way else None)
        sim.heal()
        with taking(1):
            assert await receive(server) == b"in flight, later"


async def test_held_bytes_are_lost_with_the_power(autojump_clock):
    async with connected() as (sim, leader, server, client):
        sim.partition([0], [1])
        server.send_nowait(b"held")
        await trio.sleep(5)
        leader.power_off()
        sim.heal()
        await trio.sleep(5)
        assert client.receive_nowait() is None


@pytest.mark.parametrize("fault", ["power", "partition", "one way"])
async def test_keepalive_times_out(autojump_clock, fault):
    async with connected() as (sim, leader, _, client):
        client.watch_host(10)
        await trio.sleep(100)
        if fault == "power":
            leader.power_off()
        else:
            sim.partition([0], [1], one_way=fault == "one way")
        with taking(10), pytest.raises(OSError) as caught:
            await receive(client)
        assert caught.value.errno == errno.ETIMEDOUT


async def test_keepalive_forgives_a_short_partition_and_can_be_disarmed(autojump_clock):
    async with connected() as (sim, _, _, client):
        client.watch_host(10)
        for recover in sim.heal, lambda: client.watch_host(None):
            sim.partition([0], [1])
            await trio.sleep(9)
            recover()
            await trio.sleep(100)
            assert client.receive_nowait() is None
