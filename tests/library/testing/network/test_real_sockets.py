"""Each scenario runs on the real loopback and on a simulated node, and must end the same way."""

import contextlib
import errno
import socket
import ssl
import struct
import sys

import h11
import pytest
import trio
import trustme

from trio_replica import RankLost, open_replica, query_status
from trio_replica.testing import open_simulation, run
from trio_replica_commands import http

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator models Linux")

HERE = "127.0.0.1"
SCENARIOS = []


def scenario(*expected, slow=False):
    """The function calls `see` with what it finds. `expected` keeps both from failing alike."""

    def register(function):
        marks = [pytest.mark.slow] if slow else []
        SCENARIOS.append(pytest.param(function, list(expected), id=function.__name__, marks=marks))
        return function

    return register


class Observer:
    def __init__(self):
        self.seen = []

    def __call__(self, *facts):
        self.seen += facts

    @contextlib.contextmanager
    def failure(self):
        try:
            yield
        except OSError as error:
            self(errno.errorcode.get(error.errno, type(error).__name__))
        except Exception as error:
            self(type(error).__name__)
        else:
            self("no error")


async def settle():
    """Let what has been sent arrive."""
    await trio.sleep(0.02)


def new_socket(*options, family=socket.AF_INET):
    sock = trio.socket.socket(family)
    for option in options:
        sock.setsockopt(socket.SOL_SOCKET, option, 1)
    return sock


@contextlib.asynccontextmanager
async def listening(*options, backlog=8):
    with new_socket(*options) as listener:
        await listener.bind((HERE, 0))
        listener.listen(backlog)
        yield listener


@contextlib.asynccontextmanager
async def pair():
    async with listening() as listener:
        with new_socket() as client:
            await client.connect(listener.getsockname())
            server, _ = await listener.accept()
            with server:
                yield client, server


async def read_all(sock):
    received = b""
    while data := await sock.recv(65536):
        received += data
    return received


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@scenario(("0.0.0.0", 0), "ENOTCONN", True, True, HERE)
async def addresses(see):
    with new_socket() as fresh:
        see(fresh.getsockname())
        with see.failure():
            fresh.getpeername()
    async with pair() as (client, server):
        see(client.getsockname() == server.getpeername())
        see(client.getpeername() == server.getsockname(), client.getsockname()[0])


@scenario("ENOTCONN", "EPIPE", "EINVAL", "ENOTCONN")
async def a_socket_that_is_not_connected(see):
    with new_socket() as sock:
        for call in lambda: sock.recv(1), lambda: sock.send(b"x"), sock.accept:
            with see.failure():
                await call()
        with see.failure():
            sock.shutdown(socket.SHUT_WR)


@scenario("ECONNREFUSED", ConnectionRefusedError)
async def a_port_where_nobody_listens(see):
    with new_socket() as holder, new_socket() as client:
        await holder.bind((HERE, 0))
        with see.failure():
            await client.connect(holder.getsockname())
        with pytest.raises(OSError, match="all attempts") as caught:
            await trio.open_tcp_stream(*holder.getsockname())
        see(type(caught.value.__cause__.exceptions[0]))


@scenario("EADDRNOTAVAIL", "OverflowError", "ValueError", "no error", "EINVAL")
async def bad_binds(see):
    with new_socket() as sock:
        for address in ("203.0.113.9", 0), (HERE, 65536), HERE, (HERE, 0), (HERE, 0):
            with see.failure():
                await sock.bind(address)


@scenario("EADDRINUSE", "EADDRINUSE", "no error")
async def a_port_in_use(see):
    async with listening(socket.SO_REUSEADDR) as listener:
        for ip in HERE, "0.0.0.0", "127.0.0.2":
            with new_socket(socket.SO_REUSEADDR) as rival, see.failure():
                await rival.bind((ip, listener.getsockname()[1]))


@scenario("EADDRINUSE")
async def two_may_bind_but_only_one_may_listen(see):
    with new_socket(socket.SO_REUSEADDR) as one, new_socket(socket.SO_REUSEADDR) as two:
        await one.bind((HERE, 0))
        await two.bind(one.getsockname())
        one.listen()
        with see.failure():
            two.listen()


@scenario(True)
async def a_port_shared_on_purpose(see):
    async with listening(socket.SO_REUSEPORT) as one:
        with new_socket(socket.SO_REUSEPORT) as two, new_socket() as client:
            await two.bind(one.getsockname())
            two.listen()
            await client.connect(one.getsockname())
            await settle()
            see(one.is_readable() != two.is_readable())


@scenario("EADDRINUSE", "no error", "no error")
async def time_wait_holds_the_port_of_whoever_closes_first(see):
    for options, server_first in ((), True), ((socket.SO_REUSEADDR,), True), ((), False):
        async with listening(*options) as listener:
            address = listener.getsockname()
            with new_socket() as client:
                await client.connect(address)
                server, _ = await listener.accept()
                first, second = (server, client) if server_first else (client, server)
                first.close()
                await read_all(second)
                second.close()
        await settle()
        with new_socket(*options) as again, see.failure():
            await again.bind(address)


@scenario("EISCONN", "EINVAL")
async def a_connected_socket_is_spent(see):
    async with pair() as (client, server):
        with see.failure():
            await server.connect(client.getsockname())
        with see.failure():
            client.listen()


@scenario(b"question", "EPIPE", b"answer", True)
async def half_close(see):
    async with pair() as (client, server):
        await client.send(b"question")
        client.shutdown(socket.SHUT_WR)
        see(await read_all(server))
        with see.failure():
            await client.send(b"more")
        await server.send(b"answer")
        server.close()
        see(await read_all(client), client.did_shutdown_SHUT_WR)


@scenario(b"")
async def shutting_down_the_reading_side(see):
    async with pair() as (client, _):
        client.shutdown(socket.SHUT_RD)
        see(await client.recv(1))


@scenario("ECONNRESET", b"", "EPIPE", "ENOTCONN")
async def closing_with_unread_bytes_resets(see):
    async with pair() as (client, server):
        await client.send(b"unread")
        await settle()
        server.close()
        with see.failure():
            await client.recv(1)
        see(await client.recv(1))
        with see.failure():
            await client.send(b"x")
        with see.failure():
            client.getpeername()


@scenario("no error", "EPIPE")
async def only_the_second_write_to_a_closed_peer_fails(see):
    async with pair() as (client, server):
        server.close()
        for _ in range(2):
            await settle()
            with see.failure():
                await client.send(b"x")


@scenario("ECONNRESET", 0)
async def no_lingering_resets(see):
    async with pair() as (client, server):
        server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.close()
        await settle()
        for _ in range(2):
            code = client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            see(errno.errorcode.get(code, code))


@scenario("ECONNRESET")
async def a_listener_that_closes_resets_those_it_has_not_accepted(see):
    with new_socket() as client:
        async with listening() as listener:
            await client.connect(listener.getsockname())
            await settle()
        with see.failure():
            await client.recv(1)


@scenario("no error", "no error", "TooSlowError", -1)
async def a_full_backlog_answers_nobody(see):
    async with listening(backlog=1) as listener:
        with new_socket() as one, new_socket() as two, new_socket() as three:
            for client in one, two, three:
                with see.failure(), trio.fail_after(0.1 if client is three else 30):
                    await client.connect(listener.getsockname())
                await settle()
            see(three.fileno())  # A cancelled connect closes the socket.


@scenario(1, slow=True)
async def a_dropped_syn_is_sent_again_after_a_second(see):
    async with listening(backlog=0) as listener, trio.open_nursery() as nursery:

        async def make_room():
            await trio.sleep(0.3)
            (await listener.accept())[0].close()

        with new_socket() as one, new_socket() as two:
            await one.connect(listener.getsockname())
            await settle()
            nursery.start_soon(make_room)
            began = trio.current_time()
            await two.connect(listener.getsockname())
            see(min(round(trio.current_time() - began), 1))


@scenario(True)
async def a_sender_waits_for_its_reader_and_nothing_is_lost(see):
    async with pair() as (client, server):
        chunk, sent = bytes(range(256)) * 256, b""
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        with trio.move_on_after(0.05):
            while True:
                sent += chunk[: await client.send(chunk)]
                assert len(sent) < 20_000_000
        client.close()
        see(sent and await read_all(server) == sent)


@scenario(False, True, b"a", b"a", 1, b"b", b"", "ValueError")
async def ways_to_read(see):
    async with pair() as (client, server):
        see(server.is_readable())
        await client.send(memoryview(b"abc"))
        await settle()
        see(server.is_readable(), await server.recv(1, socket.MSG_PEEK), await server.recv(1))
        buffer = bytearray(1)
        see(await server.recv_into(buffer), bytes(buffer), await server.recv(0))
        with see.failure():
            await server.recv(-1)


@scenario("BusyResourceError", "ClosedResourceError", "EBADF", "EBADF")
async def two_readers_and_a_close(see):
    async def read():
        with see.failure():
            await client.recv(1)

    async with pair() as (client, _):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            await settle()
            await read()
            client.close()
        await read()
        with see.failure():
            client.getsockname()


@scenario("ClosedResourceError", "ClosedResourceError")
async def closing_a_listener_ends_its_accept(see):
    async def accept():
        with see.failure():
            await listener.accept()

    [listener] = await trio.open_tcp_listeners(0, host=HERE)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(accept)
        await settle()
        await listener.aclose()
    await accept()


@scenario(b"kept")
async def every_call_is_a_checkpoint_and_a_cancelled_one_does_nothing(see):
    async with pair() as (client, server):
        with trio.testing.assert_checkpoints():
            await client.send(b"kept")
        await settle()
        for call in lambda: client.send(b"lost"), lambda: server.recv(9), client.wait_writable:
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught
        client.close()
        with trio.testing.assert_checkpoints():
            see(await read_all(server))


@scenario(0, 1, 20000, 0, "EINVAL", "EINVAL", 1)
async def options(see):
    with new_socket() as sock:
        see(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 7)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 10000)
        see(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        see(sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
        see(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        for bad in 0, b"x":
            with see.failure():
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, bad)
        await sock.bind((HERE, 0))
        sock.listen()
        see(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


@scenario("ETIMEDOUT", slow=True)
async def a_user_timeout_gives_up_on_a_peer_that_does_not_read(see):
    async with pair() as (client, _):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 300)
        with see.failure():
            while True:
                await client.send(bytes(65536))


@scenario("::ffff:127.0.0.1", "ECONNREFUSED")
async def ipv6_takes_ipv4_unless_told_not_to(see):
    for only in False, True:
        with new_socket(family=socket.AF_INET6) as listener, new_socket() as client:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, only)
            await listener.bind(("::" if only else "::ffff:127.0.0.1", 0))
            listener.listen()
            with see.failure() if only else contextlib.nullcontext():
                await client.connect((HERE, listener.getsockname()[1]))
                server, peer = await listener.accept()
                server.close()
                see(peer[0])


@scenario("EADDRINUSE", "no error", b"hello")
async def finding_a_free_port_with_the_standard_library(see):
    def free_port():
        with socket.socket() as probe:
            probe.bind(("", 0))
            with socket.socket() as rival, see.failure():
                rival.bind(probe.getsockname())
            return probe.getsockname()[1]

    port = free_port()
    with see.failure():
        plain = socket.create_server((HERE, port))
    with trio.socket.from_stdlib_socket(plain) as listener:
        async with await trio.open_tcp_stream(HERE, port) as stream:
            await stream.send_all(b"hello")
        with (await listener.accept())[0] as server:
            see(await read_all(server))


@scenario((HERE, 80), HERE, ("0.0.0.0", 80), (HERE, "80"), "gaierror")
async def lookups_that_need_no_name_server(see):
    found = await trio.socket.getaddrinfo("localhost", 80, socket.AF_INET, socket.SOCK_STREAM)
    see(found[0][4], socket.gethostbyname("localhost"))
    see(socket.getaddrinfo(None, 80, socket.AF_INET, flags=socket.AI_PASSIVE)[0][4])
    see(await trio.socket.getnameinfo((HERE, 80), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV))
    with see.failure():
        await trio.socket.getaddrinfo("localhost", 80, flags=socket.AI_NUMERICHOST)


@scenario(slow=True)
async def trios_own_checks_of_a_stream(see):
    async with contextlib.AsyncExitStack() as stack:

        async def streams():
            return tuple(map(trio.SocketStream, await stack.enter_async_context(pair())))

        await trio.testing.check_half_closeable_stream(streams, None)


@scenario(b"secret")
async def tls(see):
    authority = trustme.CA()
    server_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_side = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(HERE).configure_cert(server_side)
    authority.configure_trust(client_side)

    async def tell(stream):
        await stream.send_all(b"secret")
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        listeners = await trio.open_ssl_over_tcp_listeners(0, server_side, host=HERE)
        await nursery.start(trio.serve_listeners, tell, listeners)
        address = listeners[0].transport_listener.socket.getsockname()
        async with await trio.open_ssl_over_tcp_stream(*address, ssl_context=client_side) as stream:
            see(await stream.receive_some())
            nursery.cancel_scope.cancel()


# Launchers, each with a health endpoint that a probe watches


def free_port():
    with socket.socket() as probe:
        probe.bind((HERE, 0))
        return probe.getsockname()[1]


async def probe(port):
    try:
        stream = await trio.open_tcp_stream(HERE, port)
    except OSError:
        return "refused"
    client = h11.Connection(h11.CLIENT)
    async with stream:
        await stream.send_all(client.send(h11.Request(method="GET", target="/", headers=HEADERS)))
        while (event := client.next_event()) is h11.NEED_DATA:
            client.receive_data(await stream.receive_some())
    return event.status_code


HEADERS = [("host", "launcher")]


class Launcher:
    def __init__(self, addr, rank):
        self.addr, self.rank, self.port = addr, rank, free_port()
        self.scope = trio.CancelScope()
        self.inside, self.ended = trio.Event(), trio.Event()
        self.replica = self.error = None

    async def answer(self, exchange):
        await exchange.respond(200 if self.inside.is_set() else 503)

    async def run(self, task_status):
        with self.scope:
            async with trio.open_nursery() as nursery:
                listeners = await trio.open_tcp_listeners(self.port, host=HERE)
                await nursery.start(http.serve, listeners, self.answer)
                task_status.started(self)
                try:
                    async with open_replica(self.addr, rank=self.rank, nnodes=2) as self.replica:
                        self.inside.set()
                        await trio.sleep_forever()
                except RankLost as error:
                    self.error = error
                nursery.cancel_scope.cancel()
        self.ended.set()


@contextlib.asynccontextmanager
async def assembled(see):
    addr = f"{HERE}:{free_port()}"
    async with trio.open_nursery() as nursery:
        leader = await nursery.start(Launcher(addr, 0).run)
        see(await probe(leader.port))
        worker = await nursery.start(Launcher(addr, 1).run)
        await leader.inside.wait()
        await worker.inside.wait()
        see(await probe(leader.port))
        yield leader, worker


@scenario(503, 200, None, "refused", "refused")
async def a_launcher_is_ready_from_assembly_until_shutdown(see):
    async with assembled(see) as (leader, worker):
        leader.replica.shutdown("done")
    see(worker.error, await probe(leader.port), await probe(worker.port))


@scenario(503, 200, 1, "refused")
async def a_lost_worker_takes_the_leaders_endpoint_down(see):
    async with assembled(see) as (leader, worker):
        worker.scope.cancel()
    see(leader.error.rank, await probe(leader.port))


@scenario(503, 200, "running")
async def a_probe_aimed_at_the_leaders_port_does_no_harm(see):
    async with assembled(see) as (leader, _):
        async with await trio.open_tcp_stream(HERE, int(leader.addr.split(":")[1])) as stream:
            await stream.send_all(b"GET / HTTP/1.1\r\n\r\n")
            with contextlib.suppress(trio.BrokenResourceError):
                while await stream.receive_some():
                    pass
        see((await query_status(leader.addr)).state)
        leader.replica.shutdown("done")


@scenario(200, "/hello", "ConnectError", slow=True)
async def httpx_against_our_http_server(see):
    httpx = pytest.importorskip("httpx2")

    async def answer(exchange):
        await exchange.respond(200, exchange.path)

    async with httpx.AsyncClient(trust_env=False) as client:
        async with trio.open_nursery() as nursery:
            listeners = await trio.open_tcp_listeners(0, host=HERE)
            await nursery.start(http.serve, listeners, answer)
            url = f"http://{HERE}:{listeners[0].socket.getsockname()[1]}/hello"
            response = await client.get(url)
            see(response.status_code, response.text)
            nursery.cancel_scope.cancel()
        await settle()
        with see.failure():
            await client.get(url)


@scenario(b"hello", True, "EndOfStream")
async def anyio_on_both_ends(see):
    anyio = pytest.importorskip("anyio")
    async with await anyio.create_tcp_listener(local_host=HERE) as listeners:
        port = listeners.extra(anyio.abc.SocketAttribute.local_port)
        async with await anyio.connect_tcp(HERE, port) as client:
            async with await listeners.listeners[0].accept() as server:
                await server.send(b"hello")
            see(b"".join([data async for data in client]))
            see(client.extra(anyio.abc.SocketAttribute.remote_port) == port)
            with see.failure():
                await client.receive()


@pytest.mark.parametrize(("story", "expected"), SCENARIOS)
def test_both_worlds_agree(story, expected):
    async def observe():
        with trio.fail_after(60):
            await story(see := Observer())
        return see.seen

    async def simulated():
        async with open_simulation(1) as sim:
            return await sim.start(0, observe).wait()

    if "ipv6" in story.__name__ and not has_ipv6():
        pytest.skip("this machine has no IPv6")
    assert trio.run(observe) == expected, "Linux disagrees"
    for seed in range(2):
        assert run(simulated, seed=seed) == expected
