"""The least that trio can do for the same job: a task per socket, one byte, one event."""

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
        self.streams = [stream]
        self.released = trio.Event()

    async def read(self, stream, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await stream.receive_some():
                if b"x" in data:
                    self.released.set()
                if b"p" in data:
                    await stream.send_all(b"p")
        scope.cancel()

    async def barrier(self):
        self.released = trio.Event()
        await self.streams[0].send_all(b"x")
        await self.released.wait()


@contextlib.asynccontextmanager
async def join(port, rank, nnodes, ping_every=None):
    async with trio.open_nursery() as nursery:
        if rank:
            stream = await trio.open_tcp_stream("127.0.0.1", port)
            member, listeners = Worker(stream), []
            nursery.start_soon(member.read, stream, nursery.cancel_scope)
        else:
            member = Leader(nnodes, ping_every)
            listeners = await trio.open_tcp_listeners(port, host="127.0.0.1")
            nursery.start_soon(member.listen, listeners[0], nursery)
        await member.barrier()
        yield member
        nursery.cancel_scope.cancel()
    for resource in member.streams + listeners:
        resource.socket.close()
