"""Ranks that behave, and peers that send whatever a test likes."""

import json
from contextlib import asynccontextmanager, suppress

import trio

from trio_replica import open_replica

JOIN = {
    "type": "join",
    "version": 1,
    "rank": 1,
    "nnodes": 2,
    "host": "raw",
    "pid": 7,
    "silence_timeout": 10,
}
SEATED = {"type": "seated", "version": 1, "host": "raw", "pid": 7, "silence_timeout": 10}
ASSEMBLED = {"type": "assembled", "id": "raw", "attempt": 0}


def finishing(**options):
    async def launcher():
        async with open_replica(**options) as replica:
            await replica.finish()
            return replica.id

    return launcher


def serving(**options):
    async def launcher():
        async with open_replica(**options):
            await trio.sleep_forever()

    return launcher


class RawPeer:
    def __init__(self, stream):
        self.stream = stream
        self._unread = b""
        self._sending = trio.Lock()  # One task may be beating while another speaks.

    async def send(self, *messages):
        """Each is a mapping, or else the very bytes. The other side may hang up meanwhile."""
        lines = [m if isinstance(m, bytes) else json.dumps(m).encode() + b"\n" for m in messages]
        with suppress(trio.BrokenResourceError):
            async with self._sending:
                await self.stream.send_all(b"".join(lines))

    async def receive(self):
        """The next message but for beats, or `None` once the other side has hung up."""
        line = await self.receive_line()
        return None if line is None else json.loads(line)

    async def receive_line(self):
        """The same, as the bytes that were sent. The network may deliver those in any pieces."""
        with suppress(trio.BrokenResourceError):
            while b"\n" in self._unread or await self._read():
                line, newline, rest = self._unread.partition(b"\n")
                if newline:
                    self._unread = rest
                    if json.loads(line)["type"] != "beat":
                        return line
        return None

    async def _read(self):
        self._unread += (data := await self.stream.receive_some())
        return data

    async def receive_all(self):
        messages = []
        while message := await self.receive():
            messages.append(message)
        return messages


async def connect(sim, *messages, host="stranger"):
    await trio.sleep(1e-6)  # A leader that was only just started is listening by then.
    peer = RawPeer(await sim.connect(host=host))
    await peer.send(*messages)
    return peer


async def take_seat(sim, **changes):
    """Join as the last worker, and return once the replica has assembled."""
    peer = await connect(sim, JOIN | {"nnodes": sim.nnodes} | changes)
    while (await peer.receive())["type"] != "assembled":
        pass
    return peer


@asynccontextmanager
async def posing_as_leader(script):
    """Yield an address on loopback, where `script(peer)` meets whoever dials."""

    async def handle(stream):
        peer = RawPeer(stream)
        await script(peer)
        await peer.receive_all()

    async with trio.open_nursery() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, handle, listeners)
        with trio.fail_after(60):
            yield f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        nursery.cancel_scope.cancel()
