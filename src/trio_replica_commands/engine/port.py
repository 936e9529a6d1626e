"""The engine's HTTP port: opening it, its limits, and accepting connections fast enough."""

import socket
from contextlib import suppress
from functools import partial

import trio

from trio_replica.launching import Address
from trio_replica_commands import http

from .errors import render_error
from .settings import EngineSettings

LIMITS = http.Limits(body_bytes=4 * 1024 * 1024, connections=4096, keep_alive_seconds=5)
OPEN_FILES = 2 * LIMITS.connections  # Each may have its body in a temporary file.

_BURST = 256


class CannotListen(Exception):
    pass


async def open_port(
    nursery: trio.Nursery, settings: EngineSettings, handler: http.Handler, what: str
) -> list[str]:
    """Start serving in `nursery`, and return the URLs. `what` is for the error message."""
    try:
        listeners = await trio.open_tcp_listeners(settings.port, host=settings.host)
    except (OSError, UnicodeError) as error:
        raise CannotListen(
            f"cannot serve {what} on {Address(settings.host or '*', settings.port)}: "
            f"{error}. Check --host and --port; ranks on one machine need different ports"
        ) from None
    serve = partial(http.serve, limits=LIMITS, render_error=partial(render_error, settings.dialect))
    await nursery.start(serve, map(BurstListener, listeners), handler)
    return [f"http://{Address(*listener.socket.getsockname()[:2])}" for listener in listeners]


class BurstListener(trio.abc.Listener[trio.SocketStream]):
    """Takes the connections that are already waiting without letting other tasks run between.

    trio's own listener takes one in each turn of the event loop. With hundreds of streams to feed,
    a turn is so long that a crowd of clients, and any health check behind it, waits for seconds.
    """

    def __init__(self, listener: trio.SocketListener) -> None:
        self._listener = listener
        inner = listener.socket
        self._socket = socket.fromfd(inner.fileno(), inner.family, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._taken = 0

    async def accept(self) -> trio.SocketStream:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._taken < _BURST:
            with suppress(OSError):  # None is waiting, or trio's listener will meet the error too.
                connection, _ = self._socket.accept()
                self._taken += 1
                return trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        self._taken = 0
        return await self._listener.accept()

    async def aclose(self) -> None:
        self._socket.close()
        await self._listener.aclose()
