"""What `trio.socket.socket()` gives on a node. It has the checkpoints and errors of trio's own."""

import os
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self, TypeVar

import trio

from .._kernel.sockets import Socket
from .descriptor import Address, Descriptor, refuse
from .stdlib_socket import DEFAULT_BACKLOG, no_descriptor, view_of

T = TypeVar("T")

# trio's streams and anyio's call `fileno()`, but only to see whether the socket is closed.
_ASK_ONLY_IF_CLOSED = (trio.SocketStream.send_all.__globals__["__name__"], "anyio._backends._trio")
_NO_SUCH_DESCRIPTOR = 2**31 - 1


class TrioSocket(trio.socket.SocketType):
    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        self._did_shutdown_write = False

    def __repr__(self) -> str:
        return f"<simulated trio.socket.socket on {self._descriptor.process.hostname}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def family(self) -> socket.AddressFamily:
        return self._descriptor.family

    @property
    def type(self) -> socket.SocketKind:
        return socket.SOCK_STREAM

    @property
    def proto(self) -> int:
        return self._descriptor.proto

    @property
    def did_shutdown_SHUT_WR(self) -> bool:
        return self._did_shutdown_write

    @property
    def _sock(self) -> socket.socket:
        """anyio looks here for addresses and options."""
        return view_of(self._descriptor)

    # Calls that never wait

    def close(self) -> None:
        self._descriptor.close()

    def listen(self, backlog: int = DEFAULT_BACKLOG) -> None:
        self._descriptor.listen(backlog)

    def shutdown(self, flag: int) -> None:
        self._descriptor.shutdown(flag)
        self._did_shutdown_write |= flag != socket.SHUT_RD

    def getsockname(self) -> Address:
        return self._descriptor.getsockname()

    def getpeername(self) -> Address:
        return self._descriptor.getpeername()

    def getsockopt(self, level: int, optname: int, buflen: int | None = None) -> Any:
        return self._descriptor.getsockopt(level, optname, buflen)

    def setsockopt(self, level: int, optname: int, value: Any, optlen: int | None = None) -> None:
        self._descriptor.setsockopt(level, optname, value)

    def is_readable(self) -> bool:
        return self._descriptor.is_readable()

    def set_inheritable(self, inheritable: bool) -> None:
        """No simulated child inherits a socket."""

    def get_inheritable(self) -> bool:
        return False

    def fileno(self) -> int:
        if self._descriptor.closed:
            return -1
        if sys._getframe(1).f_globals.get("__name__") not in _ASK_ONLY_IF_CLOSED:
            no_descriptor()
        return _NO_SUCH_DESCRIPTOR

    def detach(self) -> NoReturn:
        no_descriptor()

    def take_connection(self) -> Socket:
        """What `detach()` does for the library on a real machine."""
        return self._descriptor.take_connection()

    def dup(self) -> NoReturn:
        no_descriptor()

    # Calls that may wait

    async def bind(self, address: Any) -> None:
        ip, port = await self._resolve(address, socket.AI_PASSIVE)
        await trio.lowlevel.checkpoint()
        self._descriptor.bind(ip, port)

    async def connect(self, address: Any) -> None:
        try:
            ip, port = await self._resolve(address, 0)
            await trio.lowlevel.checkpoint()
            self._descriptor.start_connecting(ip, port)
            try:
                await self._descriptor.finish_connecting()
            except OSError as error:
                await self._stop_if_killed()
                code = error.errno or 0
                text = f"Error connecting to {(ip, port)!r}: {os.strerror(code)}"
                raise OSError(code, text) from None
        except trio.Cancelled:
            self.close()  # As in trio, since the kernel cannot take a connect back.
            raise

    async def accept(self) -> tuple["TrioSocket", Address]:
        descriptor = self._descriptor
        accepted, address = await self._retry(descriptor.accept, descriptor.wait_readable)
        return TrioSocket(accepted), address

    async def wait_writable(self) -> None:
        await self._descriptor.wait_writable()
        await self._stop_if_killed()

    async def send(self, data: Any, flags: int = 0, /) -> int:
        descriptor = self._descriptor
        with memoryview(data) as given, given.cast("B") as view:
            return await self._retry(lambda: descriptor.send(view, flags), descriptor.wait_writable)

    async def recv(self, buflen: int, flags: int = 0, /) -> bytes:
        descriptor = self._descriptor
        return await self._retry(lambda: descriptor.recv(buflen, flags), descriptor.wait_readable)

    async def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        with memoryview(buffer) as given, given.cast("B") as view:
            if nbytes > len(view):
                raise ValueError("buffer too small for requested bytes")
            data = await self.recv(nbytes or len(view), flags)
            view[: len(data)] = data
        return len(data)

    async def _not_for_streams(self, *_: Any, **__: Any) -> NoReturn:
        refuse("used sendto, sendmsg, recvfrom or recvmsg in place of send or recv")

    sendto = sendmsg = recvfrom = recvfrom_into = recvmsg = recvmsg_into = _not_for_streams

    async def _retry(self, call: Callable[[], T], wait: Callable[[], Awaitable[None]]) -> T:
        """A checkpoint, which is cancelled either before `call` has had an effect or not at all."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            result = call()
        except BlockingIOError:
            pass
        except Exception:
            await trio.lowlevel.cancel_shielded_checkpoint()
            raise
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()
            return result
        while True:
            await wait()
            await self._stop_if_killed()
            try:
                return call()
            except BlockingIOError:
                continue

    async def _stop_if_killed(self) -> None:
        """A real process does not live to see its own sockets break."""
        if not self._descriptor.process.alive:
            await trio.lowlevel.checkpoint_if_cancelled()

    async def _resolve(self, address: Any, flags: int) -> tuple[str, int]:
        ipv6 = self.family == socket.AF_INET6
        if not isinstance(address, tuple) or not 2 <= len(address) <= (4 if ipv6 else 2):
            raise ValueError("address should be a (host, port) tuple")
        host, port = address[:2]
        if ipv6 and not self._descriptor.options["IPV6_V6ONLY"]:
            flags |= socket.AI_V4MAPPED
        # getaddrinfo would quietly wrap a port that is out of range.
        service = 0 if isinstance(port, int) else port
        found = await trio.socket.getaddrinfo(
            host or None, service, self.family, self.type, self.proto, flags
        )
        found_address: Address = found[0][4]
        return found_address[0], port if isinstance(port, int) else found_address[1]
