"""The least that trio can do for the same job: a reader task per socket, one byte, one event.

A worker has no task but its own, so it notices nothing unless it happens to be reading.
"""

import contextlib

import trio


class Leader:
    def __init__(self, nnodes, ping_every):
        self.workers = nnodes - 1
        self.ping_every = ping_every
        self.streams = []
        self.heard = 0
        self.everyone = trio.Event()

    async def listen(self, listener, nursery):
        while True:
            stream = await listener.accept()
            self.streams.append(stream)
            nursery.start_soon(self.read, stream, nursery.cancel_scope)

    async def read(self, stream, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            while await stream.receive_some():
                self.heard += 1
                if self.heard == self.workers:
                    self.everyone.set()
                while self.ping_every:
                    await trio.sleep(self.ping_every)
                    await stream.send_all(b"p")
                    await stream.receive_some()
        scope.cancel()

    async def barrier(self):
        await self.everyone.wait()
        self.heard, self.everyone = 0, trio.Event()
        for stream in self.streams:
            await stream.send_all(b"x")


class Worker:
    def __init__(self, stream):
        self.stream = stream

    async def barrier(self):
        await self.stream.send_all(b"x")
        await self.answer_pings(until=b"x")

    async def answer_pings(self, until=b"never"):
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await self.stream.receive_some():
                if b"p" in data:
                    await self.stream.send_all(b"p")
                if until in data:
                    return


@contextlib.asynccontextmanager
async def join(port, rank, nnodes, ping_every=None):
    if rank:
        with trio.socket.socket() as sock:
            await sock.connect(("127.0.0.1", port))
            worker = Worker(trio.SocketStream(sock))
            await worker.barrier()
            yield worker
        return
    leader = Leader(nnodes, ping_every)
    [listener] = await trio.open_tcp_listeners(port, host="127.0.0.1")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(leader.listen, listener, nursery)
        await leader.barrier()
        yield leader
        nursery.cancel_scope.cancel()
    for resource in [*leader.streams, listener]:
        resource.socket.close()


async def hold(member):
    """Stay until the replica is lost."""
    if isinstance(member, Worker):
        await member.answer_pings()
    else:
        await trio.sleep_forever()
