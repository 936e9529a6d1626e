"""A child's piped output, which must not hold up the child while it is being stopped."""

import operator
import os
from contextlib import suppress

import trio

KEPT_BYTES = 1024 * 1024
READER_PATIENCE_SECONDS = 1.0
_CHUNK_BYTES = 64 * 1024


class Output(trio.abc.ReceiveStream):
    """An ordinary pipe, until the child is asked to stop.

    By then its reader has often been cancelled. A child that logs as it saves its state would
    block on the full pipe, and be killed with nothing saved. So from then on we read the pipe
    ourselves, and keep the end of the output for whoever asks, even after the block.
    """

    def __init__(self, pipe: trio.lowlevel.FdStream) -> None:
        self._pipe = pipe
        self._reading = trio.StrictFIFOLock()
        self._unread = bytearray()
        self._ended = False
        self._closed = False
        self._taken = trio.Event()

    def fileno(self) -> int:
        return self._pipe.fileno()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = _CHUNK_BYTES if max_bytes is None else operator.index(max_bytes)
        if size < 1:
            raise ValueError("max_bytes must be 1 or more")
        if self._unread:
            await trio.lowlevel.checkpoint()
        if not self._unread:
            async with self._reading:
                if not self._unread:
                    await self._read(size)
        if self._closed:
            raise trio.ClosedResourceError("this stream was closed")
        data = bytes(self._unread[:size])
        del self._unread[:size]
        self._taken.set()
        return data

    async def aclose(self) -> None:
        self._closed = self._ended = True
        self._unread.clear()
        await self._pipe.aclose()

    async def collect(self) -> None:
        """Read to the end. Drop the oldest output only if nobody seems to be reading."""
        self._taken.set()
        while not self._ended:
            if len(self._unread) >= KEPT_BYTES:
                if self._taken.is_set():
                    self._taken = trio.Event()
                    with trio.move_on_after(READER_PATIENCE_SECONDS):
                        await self._taken.wait()
                    continue
                del self._unread[:-KEPT_BYTES]
            async with self._reading:
                await self._read(_CHUNK_BYTES)

    def release_pipe(self) -> None:
        """Take what is in the pipe, without waiting for its end: a stuck process may hold it."""
        if not self._ended:
            with suppress(BlockingIOError):
                self._unread += os.read(self._pipe.fileno(), KEPT_BYTES)
        self._ended = True
        self._pipe.close()

    async def _read(self, size: int) -> None:
        try:
            data = await self._pipe.receive_some(size)
        except trio.ClosedResourceError:
            data = b""
        self._unread += data
        self._ended |= not data
