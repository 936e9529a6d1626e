"""What the standard streams of a simulated child lead to: a pipe, a file, or nothing."""

import codecs
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Self

import trio

PIPE_BUFFER = 64 * 1024  # as on Linux
_ATOMIC_WRITE = 4096  # PIPE_BUF: no other writer's bytes get into a write of up to this size.


class Device:
    """What a descriptor refers to. This one is /dev/null. Nothing here waits."""

    def __init__(self) -> None:
        self.changed = trio.lowlevel.ParkingLot()
        self.open = Counter[type]()  # how many readers and writers it has, in all processes

    def read(self, size: int) -> bytes | None:
        """Bytes, `None` if there are none yet, or `b""` at the end."""
        return b""

    def write(self, data: bytes) -> int:
        """Take what fits, and return how many bytes that was."""
        return len(data)

    def has_room(self) -> bool:
        return True

    def release(self) -> None:
        """The last descriptor has been closed."""


class Pipe(Device):
    def __init__(self) -> None:
        super().__init__()
        self._buffer = bytearray()

    def read(self, size: int) -> bytes | None:
        if not self._buffer:
            return None if self.open[Writer] else b""
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        self.changed.unpark_all()
        return data

    def write(self, data: bytes) -> int:
        if not self.open[Reader]:
            raise BrokenPipeError("Broken pipe")
        room = PIPE_BUFFER - len(self._buffer)
        if not room or room < len(data) <= _ATOMIC_WRITE:
            return 0
        self._buffer += data[:room]
        self.changed.unpark_all()
        return min(room, len(data))

    def has_room(self) -> bool:
        return not self.open[Reader] or len(self._buffer) < PIPE_BUFFER


class Console(Device):
    """The test's own `sys.stdout` or `sys.stderr`, which is where a node prints too."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, data: bytes) -> int:
        getattr(sys, self._name).write(self._decoder.decode(data))
        return len(data)


class File(Device):
    """A real file. Unlike a real pipe, it is always ready, so the mock clock cannot race it."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = os.dup(fd)

    def read(self, size: int) -> bytes:
        return os.read(self._fd, size)

    def write(self, data: bytes) -> int:
        return os.write(self._fd, data)

    def release(self) -> None:
        os.close(self._fd)


class _Descriptor(trio.abc.AsyncResource):
    """It raises what a `trio.lowlevel.FdStream` raises."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._closed = False
        self._busy = False
        device.open[type(self)] += 1

    def duplicate(self) -> Self:
        return type(self)(Device() if self._closed else self.device)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.device.open[type(self)] -= 1
            self.device.changed.unpark_all()
            if not self.device.open.total():
                self.device.release()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._busy:
            raise trio.BusyResourceError("another task is using this stream")
        self._busy = True
        try:
            yield
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error
        finally:
            self._busy = False

    async def _wait(self, *, ready: bool) -> None:
        if ready or self._closed:
            await trio.lowlevel.checkpoint()
        else:
            await self.device.changed.park()
        if self._closed:
            raise trio.ClosedResourceError("this stream was closed")


class Reader(_Descriptor, trio.abc.ReceiveStream):
    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and max_bytes < 1:
            raise ValueError("max_bytes must be integer >= 1")
        with self._in_use():
            await self._wait(ready=True)
            while (data := self.device.read(max_bytes or PIPE_BUFFER)) is None:
                await self._wait(ready=False)
            return data


class Writer(_Descriptor, trio.abc.SendStream):
    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = bytes(memoryview(data))
        with self._in_use():
            await self._wait(ready=True)
            while rest:
                written = self.device.write(rest)
                rest = rest[written:]
                if rest:
                    await self._wait(ready=False)

    async def wait_send_all_might_not_block(self) -> None:
        with self._in_use():
            await self._wait(ready=True)
            while not self.device.has_room():
                await self._wait(ready=False)
