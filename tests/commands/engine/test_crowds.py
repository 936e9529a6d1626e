"""Many large requests, or very many streams, all at once."""

import http.client
import json
import re
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from tests.commands.engine.processes import PATIENCE
from trio_replica.launching import make_room_for
from trio_replica_commands.engine.api import BurstListener
from trio_replica_commands.engine.requests import BodyReader


def body_of(size):
    return SimpleNamespace(body_size=size, take_body=lambda: size)


async def test_large_bodies_leave_half_the_time_to_others_and_small_ones_pass(autojump_clock):
    reader, began = BodyReader(), []

    def parse_slowly(_):
        began.append(trio.current_time())
        autojump_clock.jump(1)

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(reader.read, body_of(4_000_000), parse_slowly)
        await trio.sleep(1.5)
        assert await reader.read(body_of(100), lambda _: trio.current_time()) == 1.5
    assert began == [0, 2, 4, 6]


async def test_waiting_connections_are_accepted_in_few_turns_of_the_event_loop():
    (inner,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            await trio.lowlevel.checkpoint()
            turns += 1

    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(inner.socket.getsockname()))
        async with BurstListener(inner) as listener, trio.open_nursery() as nursery:
            nursery.start_soon(count_turns)
            for _ in range(100):
                stack.enter_context((await listener.accept()).socket)
            nursery.cancel_scope.cancel()
    assert turns < 10


def begin(cluster, body, sent):
    """Send a request as far as `sent`, which is a part of its body."""
    client = http.client.HTTPConnection("127.0.0.1", cluster.port, timeout=PATIENCE)
    cluster.enter_context(closing(client))
    client.request("POST", "/v1/completions", sent, {"Content-Length": str(len(body))})
    return client


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_100_requests_of_4_mb_that_end_together_are_answered_in_bounded_memory(cluster):
    leader, worker = cluster.replica(2)
    fitting = b'{"prompt": "%s"}' % ((b"a" * 132 + b" ") * 30_000)
    too_long = b'{"prompt": "%s"}' % (b"ab " * 1_330_000)
    clients = [begin(cluster, body, body[:-1]) for body in [fitting, too_long] * 50]
    for client in clients:
        client.send(b"}")
    assert cluster.health() == 200
    for client in clients[::2]:
        assert json.load(client.getresponse())["usage"]["prompt_tokens"] == 30_000
    for client in clients[1::2]:
        response = client.getresponse()
        assert response.status == 400 and b"maximum context length" in response.read()
    assert cluster.complete().usage.completion_tokens == 16
    assert [leader.poll(), worker.poll()] == [None, None]
    peak_kb = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{leader.pid}/status").read_text())[1]
    assert int(peak_kb) < 200_000


@pytest.mark.slow
def test_2000_streams_are_all_accepted(cluster):
    make_room_for(2000)
    cluster.replica(1)
    body = b'{"prompt": "x", "stream": true, "max_tokens": 32000}'
    clients = [begin(cluster, body, body) for _ in range(2000)]
    assert cluster.health() == 200
    streams = [cluster.enter_context(client.getresponse()) for client in clients]
    assert {stream.status for stream in streams} == {200}
    assert cluster.metric("vllm:num_requests_waiting") == 2000 - 256
