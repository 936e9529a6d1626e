"""A small HTTP/1.1 server, shared by the simulated engine and the launcher's health endpoints.

    async def handler(exchange: Exchange) -> None:
        await exchange.respond(200, "ok\\n")

    await serve(await open_listeners("127.0.0.1", 8000), handler)

Nothing is shielded, so cancelling `serve` closes the port and every connection at once,
whatever the clients do.
"""

import errno
import logging
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NoReturn
from urllib.parse import parse_qsl, unquote

import h11
import trio

from trio_replica.launching import Address

logger = logging.getLogger("trio_replica.http")

TEXT = "text/plain; charset=utf-8"
JSON = "application/json"
# Every scraper reads this version. The later ones add only quoted names, which we do not use.
PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

_LINGER_SECONDS = 2
_PORTS_TO_TRY = 10
_BODY_READ_BYTES = 64 * 1024
_ALWAYS_IN_MEMORY = 16 * 1024


@dataclass(frozen=True)
class Limits:
    header_bytes: int = 16 * 1024
    body_bytes: int = 64 * 1024
    all_bodies_in_memory: int = 32 * 1024**2  # Further bytes wait in temporary files.
    all_bodies: int = 1024**3
    connections: int = 256
    idle_seconds: float = 75  # until a connection's first byte
    keep_alive_seconds: float = 75  # from a response to the next request
    request_seconds: float = 30  # from a request's first byte to its last
    send_seconds: float = 30  # for a client to take one write


class HTTPError(Exception):
    """Raised by a handler before it responds, this becomes the response."""

    def __init__(
        self, status: int, message: str, *, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.headers = headers or {}


Handler = Callable[["Exchange"], Awaitable[None]]
ErrorRenderer = Callable[[HTTPError], tuple[str, bytes]]  # to a content type and a body


def _render_as_text(error: HTTPError) -> tuple[str, bytes]:
    return TEXT, f"{error.message}\n".encode(errors="replace")


async def open_listeners(host: str | None, port: int) -> list[trio.SocketListener]:
    """Listen at every address of `host`, on one port. Raises `OSError`.

    Given port 0, trio lets the kernel choose for each address, so IPv4 and IPv6 would differ.
    """
    tries_left = _PORTS_TO_TRY
    while True:
        listeners = await trio.open_tcp_listeners(port, host=host)
        ports = [listener.socket.getsockname()[1] for listener in listeners]
        if len(set(ports)) == 1:
            return listeners
        for listener in listeners:
            listener.socket.close()
        try:
            return await trio.open_tcp_listeners(ports[0], host=host)
        except OSError as error:
            # A port that is free at the first address may be taken at another.
            tries_left -= 1
            if error.errno != errno.EADDRINUSE or not tries_left:
                raise


async def serve(
    listeners: Iterable[trio.abc.Listener[Any]],
    handler: Handler,
    *,
    limits: Limits = Limits(),
    render_error: ErrorRenderer = _render_as_text,
    task_status: trio.TaskStatus[Any] = trio.TASK_STATUS_IGNORED,
) -> NoReturn:
    """Call `handler` for each request until cancelled, and then close `listeners`.

    A handler is cancelled when its client disconnects. If it raises, the client gets a 500, or
    a truncated response where one has begun, and the server goes on.
    """
    server = _Server(handler, limits, render_error)
    await trio.serve_listeners(server.serve_connection, list(listeners), task_status=task_status)


class Exchange:
    """One whole request, and the means to answer it: `respond`, or `start_stream` and `send`."""

    def __init__(self, connection: "_Connection", request: h11.Request, body: "_Body") -> None:
        self._connection = connection
        path, _, query = request.target.decode("latin-1").partition("?")
        self.path = unquote(path)
        self.query = dict(parse_qsl(query))
        self.method = request.method.decode()
        self.headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        self._body = body
        self.body_size = body.size

    def take_body(self) -> bytes:
        """Return the body and stop holding it, since a handler may run for long. Call it once."""
        with closing(self._body):
            return self._body.read()

    def addresses(self) -> tuple[Address, Address] | None:
        """The client's and ours, unless the connection is not plain TCP or has been reset."""
        stream = self._connection.stream
        if not isinstance(stream, trio.SocketStream):
            return None
        try:
            client, ours = stream.socket.getpeername(), stream.socket.getsockname()
        except OSError:
            return None
        return Address(*client[:2]), Address(*ours[:2])

    def require_method(self, *methods: str) -> None:
        """Raise a 405 for any other method. GET implies HEAD, whose body is left out for you."""
        allowed = [*methods, "HEAD"] if "GET" in methods else methods
        if self.method not in allowed:
            message = f"{self.path} takes {' or '.join(methods)}, not {self.method}"
            raise HTTPError(405, message, headers={"allow": ", ".join(allowed)})

    async def respond(self, status: int, body: bytes | str = b"", content_type: str = TEXT) -> None:
        data = body.encode(errors="replace") if isinstance(body, str) else body
        await self._connection.respond(status, content_type, data, {})

    async def start_stream(self, content_type: str) -> None:
        """Begin a 200 response of unknown length."""
        headers = {"content-type": content_type, "cache-control": "no-cache"}
        await self._connection.send(_response(200, headers))

    async def send(self, data: bytes, *, last: bool = False) -> None:
        """Send part of a stream. A stream without a last part reaches the client as truncated."""
        ending = [h11.EndOfMessage()] if last else []
        await self._connection.send(h11.Data(data), *ending)


def _response(status: int, headers: Mapping[str, str]) -> h11.Response:
    reason = HTTPStatus(status).phrase
    return h11.Response(status_code=status, reason=reason, headers=list(headers.items()))


class _ClientGone(Exception):
    """The client has disconnected, or has stopped reading."""


@dataclass
class _AllBodies:
    limits: Limits
    size: int = 0


class _Body:
    """One request's body, from its first byte until its handler has read it.

    A limit on each body does not bound their sum. Nor can we stop reading when the sum is large,
    since a client may finish none of its uploads until all have been sent. So past one bound bodies
    go to temporary files, and past another they are refused.
    """

    def __init__(self, all_bodies: _AllBodies) -> None:
        self.size = 0
        self._all = all_bodies
        self._file = tempfile.SpooledTemporaryFile()  # noqa: SIM115 (`close` closes it)

    def append(self, data: bytes | bytearray) -> None:
        """Raises `OSError` if there is no room."""
        limits = self._all.limits
        self.size += len(data)
        self._all.size += len(data)
        if self.size > _ALWAYS_IN_MEMORY:
            if self._all.size > limits.all_bodies:
                raise OSError(errno.ENOBUFS, f"bodies of {limits.all_bodies} bytes are waiting")
            if self._all.size > limits.all_bodies_in_memory:
                self._file.rollover()
        self._file.write(data)

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def close(self) -> None:
        self._all.size -= self.size
        self.size = 0
        with suppress(OSError):  # Closing flushes, which fails on a full disk.
            self._file.close()


class _Connection:
    def __init__(self, stream: trio.abc.HalfCloseableStream, limits: Limits) -> None:
        self.stream = stream
        self._limits = limits
        self.h11 = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.header_bytes)
        self._omit_body = False

    async def receive(self, most: int | None = None) -> bool:
        """Pass some bytes to the parser. False at the end of the stream."""
        try:
            data = await self.stream.receive_some(most or self._limits.header_bytes)
        except trio.BrokenResourceError:
            data = b""
        self.h11.receive_data(bytes(data))
        return bool(data)

    async def read_request(self, body: _Body) -> Exchange:
        self._omit_body = False
        seconds = self._limits.request_seconds
        with trio.move_on_after(seconds):
            try:
                request = await self._next_event()
                if not isinstance(request, h11.Request):
                    raise _ClientGone
                self._omit_body = request.method == b"HEAD"
                await self._read_body(request, body)
                return Exchange(self, request, body)
            except h11.RemoteProtocolError as error:
                raise HTTPError(error.error_status_hint, f"bad HTTP request: {error}") from None
        raise HTTPError(408, f"the request did not arrive in full within {seconds:g} s")

    async def _read_body(self, request: h11.Request, body: _Body) -> None:
        self._check_body_size(int(dict(request.headers).get(b"content-length", 0)))
        if self.h11.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self._next_event(_BODY_READ_BYTES), h11.Data):
            self._check_body_size(body.size + len(event.data))
            try:
                body.append(event.data)
            except OSError as error:
                message = f"no room for the request's body ({error.strerror}); try again later"
                raise HTTPError(503, message) from None

    def _check_body_size(self, size: int) -> None:
        limit = self._limits.body_bytes
        if size > limit:
            raise HTTPError(413, f"the request body is over the limit of {limit} bytes")

    async def _next_event(self, most: int | None = None) -> object:
        while (event := self.h11.next_event()) is h11.NEED_DATA:
            await self.receive(most)
        return event

    async def send(self, *events: h11.Event) -> None:
        kept = (e for e in events if not (self._omit_body and isinstance(e, h11.Data)))
        data = b"".join(self.h11.send(event) or b"" for event in kept)
        try:
            with trio.fail_after(self._limits.send_seconds):
                await self.stream.send_all(data)
        except BaseException as error:
            self.h11.send_failed()
            if isinstance(error, trio.BrokenResourceError | trio.TooSlowError):
                raise _ClientGone from error
            raise

    async def respond(
        self, status: int, content_type: str, body: bytes, headers: Mapping[str, str]
    ) -> None:
        headers = {"content-type": content_type, "content-length": str(len(body)), **headers}
        await self.send(_response(status, headers), h11.Data(body), h11.EndOfMessage())

    async def cancel_on_disconnect(self, scope: trio.CancelScope) -> None:
        # Pipelined requests wait in the parser; past a bound, only a failed send can tell.
        while len(self.h11.trailing_data[0]) < self._limits.header_bytes:
            if not await self.receive():
                # Tools such as `nc` close their half and still expect a prompt answer.
                if self.h11.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                    scope.cancel("the client disconnected")
                return

    async def linger(self) -> None:
        """Closing with bytes unread would reset a client that is yet to read our answer."""
        with trio.move_on_after(_LINGER_SECONDS), suppress(trio.BrokenResourceError):
            await self.stream.send_eof()
            while await self.stream.receive_some():
                pass


class _Server:
    def __init__(self, handler: Handler, limits: Limits, render_error: ErrorRenderer) -> None:
        self._handler = handler
        self._limits = limits
        self._render_error = render_error
        self._bodies = _AllBodies(limits)
        self._open: set[trio.CancelScope] = set()
        self._awaiting_request: dict[trio.CancelScope, None] = {}  # oldest first

    async def serve_connection(self, stream: trio.abc.HalfCloseableStream) -> None:
        connection = _Connection(stream, self._limits)
        with suppress(_ClientGone), trio.CancelScope() as scope:
            if not self._make_room():
                message = f"all {self._limits.connections} connections are busy; try again"
                await self._refuse(connection, HTTPError(503, message), close=True)
                return
            self._open.add(scope)
            try:
                idle_seconds = self._limits.idle_seconds
                while True:
                    with closing(_Body(self._bodies)) as body:
                        if not await self._serve_request(connection, scope, body, idle_seconds):
                            break
                    connection.h11.start_next_cycle()
                    idle_seconds = self._limits.keep_alive_seconds
            finally:
                self._open.discard(scope)

    def _make_room(self) -> bool:
        """Silent connections give way, so that they cannot lock a health check out."""
        if len(self._open) >= self._limits.connections and self._awaiting_request:
            oldest = next(iter(self._awaiting_request))
            del self._awaiting_request[oldest]
            self._open.remove(oldest)
            oldest.cancel("another client needs the room")
        return len(self._open) < self._limits.connections

    async def _serve_request(
        self, connection: _Connection, scope: trio.CancelScope, body: _Body, idle_seconds: float
    ) -> bool:
        """Return whether the connection can take another request."""
        self._awaiting_request[scope] = None
        try:
            if not connection.h11.trailing_data[0]:
                with trio.move_on_after(idle_seconds) as idle:
                    await connection.receive()
                if idle.cancelled_caught:
                    return False
            exchange = await connection.read_request(body)
        except HTTPError as error:
            body.close()
            await self._refuse(connection, error, close=True)
            await connection.linger()
            return False
        finally:
            self._awaiting_request.pop(scope, None)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(connection.cancel_on_disconnect, nursery.cancel_scope)
            with suppress(_ClientGone):
                await self._call_handler(connection, exchange)
            nursery.cancel_scope.cancel()
        return connection.h11.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}

    async def _call_handler(self, connection: _Connection, exchange: Exchange) -> None:
        try:
            await self._handler(exchange)
        except HTTPError as error:
            await self._refuse(connection, error)
        except Exception as error:
            # After a failed send, the exception is only the client's leaving.
            if connection.h11.our_state is not h11.ERROR:
                text = f"failed to answer {exchange.method} {exchange.path!r}"
                logger.error(text, exc_info=error)
        await self._refuse(connection, HTTPError(500, "internal error; see the server's log"))

    async def _refuse(
        self, connection: _Connection, error: HTTPError, *, close: bool = False
    ) -> None:
        """Respond with `error`, unless a response has already begun."""
        if connection.h11.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            headers = dict(error.headers)
            if close:
                headers["connection"] = "close"
            await connection.respond(error.status, *self._render_error(error), headers)
