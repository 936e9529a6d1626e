import trio

from ._kernel.sockets import Socket


class Stream(trio.abc.HalfCloseableStream):
    """A simulated connection with trio's usual interface, for speaking the wire by hand."""

    def __init__(self, sock: Socket) -> None:
        self._socket = sock
        self._unread = b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = bytes(data)
        while True:
            await self._socket.wait_writable()
            try:
                rest = rest[self._socket.send_nowait(rest) :]
            except OSError as error:
                raise trio.BrokenResourceError(str(error)) from error
            if not rest:
                return

    async def wait_send_all_might_not_block(self) -> None:
        await self._socket.wait_writable()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and max_bytes < 1:
            raise ValueError("max_bytes must be at least 1")
        if self._unread:
            await trio.lowlevel.checkpoint()
        else:
            await self._socket.wait_readable()
            try:
                self._unread = self._socket.receive_nowait() or b""
            except OSError as error:
                raise trio.BrokenResourceError(str(error)) from error
        data = self._unread[:max_bytes]
        self._unread = self._unread[len(data) :]
        return data

    async def send_eof(self) -> None:
        await trio.lowlevel.checkpoint()
        self._socket.send_eof()

    async def aclose(self) -> None:
        self._unread = b""
        self._socket.close()
        await trio.lowlevel.checkpoint()
