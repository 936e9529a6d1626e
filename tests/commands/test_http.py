"""The shared HTTP server, over in-memory streams that have no buffer, on the mock clock."""

import math
import tempfile
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import pytest
import trio
from trio.testing import lockstep_stream_pair, wait_all_tasks_blocked

from trio_replica_commands.http import HTTPError, Limits, serve

LIMITS = Limits(
    header_bytes=1000,
    body_bytes=100,
    connections=3,
    idle_seconds=70,
    request_seconds=20,
    send_seconds=30,
)


class Server(trio.abc.Listener):
    def __init__(self):
        self._dialled, self._accepted = trio.open_memory_channel(math.inf)
        self.closed = False
        self.abandoned_at = []

    async def accept(self):
        return await self._accepted.receive()

    async def aclose(self):
        self.closed = True

    async def connect(self, data=b""):
        client, server = lockstep_stream_pair()
        self._dialled.send_nowait(server)
        if data:
            await client.send_all(data)
        await wait_all_tasks_blocked()
        return client

    async def ask(self, data):
        return await (await self.connect(data)).receive_some()

    async def handle(self, exchange):
        match exchange.path:
            case "/echo path":
                await exchange.respond(200, exchange.headers["host"])
            case "/body":
                await exchange.respond(200, exchange.take_body())
            case "/take":
                exchange.take_body()
                await trio.sleep_forever()
            case "/get":
                exchange.require_method("GET")
                await exchange.respond(200, "hello")
            case "/refuse":
                raise HTTPError(404, "not here")
            case "/bug":
                raise KeyError("bug")
            case "/stream" | "/broken-stream":
                await exchange.start_stream("text/plain")
                await exchange.send(b"one")
                if exchange.path == "/broken-stream":
                    raise KeyError("bug")
                await exchange.send(b"two", last=True)
            case "/wait" | "/endless":
                try:
                    if exchange.path == "/wait":
                        await trio.sleep_forever()
                    await exchange.start_stream("text/plain")
                    while True:
                        await exchange.send(b"more")
                finally:
                    self.abandoned_at.append(trio.current_time())


@asynccontextmanager
async def running(limits=LIMITS):
    server = Server()
    with trio.fail_after(1000):
        async with trio.open_nursery() as nursery:
            await nursery.start(partial(serve, [server], server.handle, limits=limits))
            yield server
            nursery.cancel_scope.cancel()


def request(target, *headers, method="GET"):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: here", *headers, "", ""]).encode()


async def read_to_end(client):
    return b"".join([data async for data in client])


async def test_one_connection_takes_many_requests_even_pipelined(autojump_clock):
    async with running() as server:
        client = await server.connect(request("/echo%20path?a=1") + request("/get"))
        assert (await client.receive_some()).endswith(b"\r\n\r\nhere")
        assert (await client.receive_some()).endswith(b"\r\n\r\nhello")
        await client.send_all(request("/stream", "Connection: close"))
        assert (await read_to_end(client)).endswith(b"3\r\none\r\n3\r\ntwo\r\n0\r\n\r\n")
        assert trio.current_time() == 0


async def test_head_has_no_body_and_other_methods_are_refused(autojump_clock):
    async with running() as server:
        head = await server.ask(request("/get", method="HEAD"))
        assert head.endswith(b"content-length: 5\r\n\r\n")
        refusal = await server.ask(request("/get", method="PUT"))
        assert refusal.startswith(b"HTTP/1.1 405") and b"allow: GET, HEAD" in refusal


async def test_a_client_that_expects_100_continue_is_told_to(autojump_clock):
    async with running() as server:
        headers = "Content-Length: 100", "Expect: 100-continue"
        client = await server.connect(request("/body", *headers, method="POST"))
        assert (await client.receive_some()).startswith(b"HTTP/1.1 100")
        await client.send_all(b"x" * 100)
        assert (await client.receive_some()).endswith(b"x" * 100)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x00\xffnot http\r\n\r\n", 400),
        (b"GET /" + b"x" * 996, 431),
        (request("/body", "Content-Length: 101", method="POST"), 413),
        (request("/body", "Transfer-Encoding: chunked") + b"65\r\n" + b"x" * 101, 413),
    ],
    ids=["garbage", "endless line", "declared body", "chunked body"],
)
async def test_a_bad_request_is_answered_and_its_connection_closed(autojump_clock, data, status):
    async with running() as server:
        assert (await read_to_end(await server.connect(data))).startswith(b"HTTP/1.1 %d" % status)
        assert trio.current_time() == 0


async def test_an_idle_connection_is_closed_without_a_word(autojump_clock):
    async with running() as server:
        assert await read_to_end(await server.connect()) == b""
        assert trio.current_time() == LIMITS.idle_seconds


async def test_a_used_connection_is_kept_alive_for_a_time_of_its_own(autojump_clock):
    async with running(replace(LIMITS, keep_alive_seconds=5)) as server:
        client = await server.connect()
        await trio.sleep(10)
        await client.send_all(request("/get"))
        assert (await read_to_end(client)).endswith(b"hello")
        assert trio.current_time() == 15


BODY = bytes(range(250)) * 400
ROOM_FOR_TWO = Limits(body_bytes=len(BODY), all_bodies_in_memory=150_000, all_bodies=250_000)


def upload(target):
    return request(target, f"Content-Length: {len(BODY)}", "Connection: close") + BODY


async def test_all_bodies_together_have_a_bound_that_spares_small_requests(autojump_clock):
    async with running(ROOM_FOR_TWO) as server:
        await server.connect(upload("/take"))  # This one no longer counts.
        first, second = [await server.connect(upload("/body")[:-1]) for _ in range(2)]
        async with trio.open_nursery() as nursery:
            third = await server.connect()
            nursery.start_soon(third.send_all, upload("/body"))
            assert (await read_to_end(third)).startswith(b"HTTP/1.1 503")
        assert (await server.ask(request("/get"))).endswith(b"hello")
        await first.aclose()
        await second.send_all(BODY[-1:])
        assert (await read_to_end(second)).endswith(BODY)
        await server.connect(upload("/wait"))
        assert (await read_to_end(await server.connect(upload("/body")))).endswith(BODY)


async def test_a_temporary_folder_is_needed_only_past_the_bound_on_memory(
    autojump_clock, monkeypatch, tmp_path
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    async with running(ROOM_FOR_TWO) as server, trio.open_nursery() as nursery:
        await server.connect(upload("/wait"))
        client = await server.connect()
        nursery.start_soon(client.send_all, upload("/body"))
        assert b"no room for the request's body (No such file" in await read_to_end(client)


async def test_a_trickled_request_has_one_deadline(autojump_clock):
    async with running() as server:
        client = await server.connect(b"G")
        await trio.sleep(15)
        await client.send_all(b"E")
        assert (await read_to_end(client)).startswith(b"HTTP/1.1 408")
        assert trio.current_time() == LIMITS.request_seconds


async def test_a_failing_handler_costs_only_its_own_request(autojump_clock):
    async with running() as server:
        client = await server.connect()
        for path, status in ("/refuse", 404), ("/bug", 500), ("/silent", 500), ("/get", 200):
            await client.send_all(request(path))
            assert (await client.receive_some()).startswith(b"HTTP/1.1 %d" % status)
        await client.send_all(request("/broken-stream"))
        assert (await read_to_end(client)).endswith(b"3\r\none\r\n")


@pytest.mark.parametrize("path", ["/wait", "/endless"])
async def test_a_disconnect_ends_the_handler_at_once(autojump_clock, path):
    async with running() as server:
        client = await server.connect(request(path))
        await trio.sleep(5)
        await client.aclose()
        await wait_all_tasks_blocked()
        assert server.abandoned_at == [5]


async def test_a_client_that_does_not_read_is_dropped_and_delays_nobody(autojump_clock):
    async with running() as server:
        await server.connect(request("/endless"))
        assert (await server.ask(request("/get"))).endswith(b"hello")
        assert trio.current_time() == 0
        await trio.sleep(100)
        assert server.abandoned_at == [LIMITS.send_seconds]


async def test_cancelling_does_not_wait_for_a_client_that_does_not_read(autojump_clock):
    async with running() as server:
        await server.connect(request("/endless"))
    assert server.abandoned_at == [0]
    assert server.closed


async def test_when_full_silent_connections_give_way_but_busy_ones_do_not(autojump_clock):
    async with running() as server:
        silent = [await server.connect() for _ in range(LIMITS.connections)]
        for oldest in silent:
            await server.connect(request("/wait"))
            assert await read_to_end(oldest) == b""
        assert (await read_to_end(await server.connect())).startswith(b"HTTP/1.1 503")
        assert (trio.current_time(), server.abandoned_at) == (0, [])


async def test_a_real_client_that_half_closes_or_oversends_still_gets_its_answer():
    async def ask(data):
        async with await trio.open_tcp_stream(*listeners[0].socket.getsockname()) as client:
            await client.send_all(data)
            await client.send_eof()
            return await read_to_end(client)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with trio.open_nursery() as nursery:
        await nursery.start(serve, listeners, Server().handle)
        for _ in range(20):
            assert (await ask(request("/get"))).endswith(b"hello")
        huge = request("/body", "Content-Length: 8000000", method="POST") + bytes(8_000_000)
        assert (await ask(huge)).startswith(b"HTTP/1.1 413")
        nursery.cancel_scope.cancel()
