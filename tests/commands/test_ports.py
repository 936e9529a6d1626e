"""Port 0 is one port, however many addresses the host has."""

import errno
import logging
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trio

from trio_replica.launching import Address
from trio_replica_commands.engine.api import Api
from trio_replica_commands.engine.dialects import Dialect
from trio_replica_commands.engine.health import Status
from trio_replica_commands.engine.settings import read_settings
from trio_replica_commands.http import open_listeners
from trio_replica_commands.launcher import health

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2")

HOSTS = "127.0.0.1", "127.0.0.2"


class TwoAddresses(ExitStack):
    """A resolver. It can also take a chosen port at the second address, just before we do."""

    ports_to_take = 0

    async def getaddrinfo(self, name, port, *_):
        if port and self.ports_to_take:
            self.ports_to_take -= 1
            self.enter_context(socket.create_server((HOSTS[1], port), reuse_port=True))
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port)) for host in HOSTS]


@pytest.fixture
async def resolver():
    with TwoAddresses() as resolver:
        trio.socket.set_custom_hostname_resolver(resolver)
        yield resolver


async def check_the_logged_port(caplog):
    (port,) = {int(message.rpartition(":")[2]) for message in caplog.messages}
    for host in HOSTS:
        async with await trio.open_tcp_stream(host, port) as stream:
            await stream.send_all(b"GET /absent HTTP/1.0\r\n\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 404")


async def test_the_engines_api(resolver, nursery, caplog):
    flags = {"--host": ["both.test"], "--port": ["0"], "--nnodes": ["1"]}
    caplog.set_level(logging.INFO, "trio_replica.engine")
    await Api(read_settings(Dialect.VLLM, flags, []), Status()).open_port(nursery, "the API")
    await check_the_logged_port(caplog)


async def test_the_launchers_health_endpoints(resolver, nursery, caplog):
    launcher = health.Launcher(SimpleNamespace(serve=False), [])
    caplog.set_level(logging.INFO, "trio_replica.run")
    await nursery.start(health.serve, launcher, Address("both.test", 0))
    await check_the_logged_port(caplog)


async def test_a_port_that_is_taken_at_one_address_is_passed_over(resolver):
    resolver.ports_to_take = 2
    first, second = await open_listeners("both.test", 0)
    async with first, second:
        assert first.socket.getsockname()[1] == second.socket.getsockname()[1]


async def test_the_search_for_a_port_ends(resolver):
    resolver.ports_to_take = 1000
    with pytest.raises(OSError) as caught:
        await open_listeners("both.test", 0)
    assert caught.value.errno == errno.EADDRINUSE
