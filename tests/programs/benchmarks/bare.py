"""The same job with no protocol: plain sockets, a task for each on the leader, and one byte.

`trio.SocketStream` would be about twice as slow, since each send and receive is a checkpoint.
A worker has no task but its own, so it notices nothing unless it happens to be reading.
"""

import contextlib
import socket

import trio
from trio.lowlevel import wait_readable, wait_writable


def prepare(sock):
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


async def receive(sock):
    await wait_readable(sock)
    return sock.recv(16)


class Leader:
    def __init__(self, nnodes, ping_every):
        self.workers = nnodes - 1
        self.ping_every = ping_every
        self.sockets = []
        self.heard = 0
        self.everyone = trio.Event()

    async def listen(self, listener, nursery):
        while True:
            await wait_readable(listener)
            with contextlib.suppress(BlockingIOError):
                while True:
                    self.sockets.append(prepare(listener.accept()[0]))
                    nursery.start_soon(self.read, self.sockets[-1], nursery.cancel_scope)

    async def read(self, sock, scope):
        with contextlib.suppress(ConnectionError):
            while await receive(sock):
                self.heard += 1
                if self.heard == self.workers:
                    self.everyone.set()
                while self.ping_every:
                    await trio.sleep(self.ping_every)
                    sock.send(b"p")
                    await receive(sock)
        scope.cancel()

    async def barrier(self):
        await self.everyone.wait()
        self.heard, self.everyone = 0, trio.Event()
        for sock in self.sockets:
            sock.send(b"x")


class Worker:
    def __init__(self, sock):
        self.sock = sock

    async def barrier(self):
        self.sock.send(b"x")
        await self.answer_pings(until=b"x")

    async def answer_pings(self, until=b"never"):
        with contextlib.suppress(ConnectionError):
            while data := await receive(self.sock):
                if b"p" in data:
                    self.sock.send(b"p")
                if until in data:
                    return


@contextlib.asynccontextmanager
async def join(port, rank, nnodes, ping_every=None):
    if rank:
        with prepare(socket.socket()) as sock:
            sock.connect_ex(("127.0.0.1", port))
            await wait_writable(sock)
            worker = Worker(sock)
            await worker.barrier()
            yield worker
        return
    leader = Leader(nnodes, ping_every)
    listener = prepare(socket.create_server(("127.0.0.1", port), backlog=0xFFFF))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(leader.listen, listener, nursery)
        await leader.barrier()
        yield leader
        nursery.cancel_scope.cancel()
    for sock in [*leader.sockets, listener]:
        sock.close()


async def hold(member):
    """Stay until the replica is lost."""
    if isinstance(member, Worker):
        await member.answer_pings()
    else:
        await trio.sleep_forever()
