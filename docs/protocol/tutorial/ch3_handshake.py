"""Chapter 3: a connection is not a worker. Usage: python ch3_handshake.py RANK"""

import math
import signal
import sys
from contextlib import asynccontextmanager, suppress

import trio
from ch2_liveness import HOST, NNODES, PORT, TIMEOUT, Failed, dial

JOINS = {f"join {rank}": rank for rank in range(1, NNODES)}


class Link:
    """A connection that carries lines of text."""

    def __init__(self, stream):
        self.stream = stream
        self.outbox, self.unsent = trio.open_memory_channel(math.inf)

    def send(self, line):
        self.outbox.send_nowait(line)  # It never waits, so a slow peer delays no other.

    async def keep_sending(self):
        with suppress(trio.BrokenResourceError):  # Noticing a loss is the reader's job.
            async for line in self.unsent:
                await self.stream.send_all(f"{line}\n".encode())

    async def receive(self):
        """Return the next line, or None if the peer is lost."""
        line = b""
        with suppress(trio.BrokenResourceError):
            while len(line) < 1000 and (byte := await self.stream.receive_some(1)):
                if byte == b"\n":
                    return line.decode(errors="replace")
                line += byte
        return None


@asynccontextmanager
async def open_link(stream):
    async with stream, trio.open_nursery() as nursery:
        link = Link(stream)
        nursery.start_soon(link.keep_sending)
        yield link
        nursery.cancel_scope.cancel()


class Replica:
    def __init__(self, rank):
        self.rank = rank
        self.seats = {}
        self.assembled = trio.Event()
        self.block = trio.CancelScope()
        self.verdict = None

    def end(self, verdict):
        self.verdict = self.verdict or verdict
        self.block.cancel()

    async def lead(self):
        await trio.serve_listeners(self.admit, await trio.open_tcp_listeners(PORT, host=HOST))

    async def admit(self, stream):
        async with open_link(stream) as link:
            rank = JOINS.get(await link.receive())
            if rank is None:
                print("ignored a stranger")
            elif rank in self.seats:
                link.send("refused")
                await link.receive()  # It hangs up when it has read that.
            else:
                await self.watch(rank, link)

    async def watch(self, rank, link):
        print(f"rank {rank} is here")
        self.seats[rank] = link
        if len(self.seats) == NNODES - 1:
            for seated in self.seats.values():
                seated.send("go")
            self.assembled.set()
        while await link.receive():
            pass
        if self.assembled.is_set():
            self.end(f"rank {rank} disconnected")
        else:
            print(f"rank {rank} has gone; its seat is free")
            del self.seats[rank]

    async def follow(self):
        while True:
            async with open_link(await dial()) as link:
                link.send(f"join {self.rank}")
                while line := await link.receive():
                    if line == "go":
                        self.assembled.set()
                    elif line == "refused":
                        return self.end(f"there is another rank {self.rank}")
                if self.assembled.is_set():
                    return self.end("rank 0 disconnected")
            await trio.sleep(0.25)


@asynccontextmanager
async def open_replica(rank):
    replica = Replica(rank)
    with trio.fail_after(TIMEOUT) as assembly:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.lead if rank == 0 else replica.follow)
            with replica.block:
                await replica.assembled.wait()
                assembly.deadline = math.inf
                yield
            nursery.cancel_scope.cancel()
    if replica.verdict:
        raise Failed(replica.verdict)


async def main(rank):
    try:
        async with open_replica(rank):
            print("working")
            await trio.sleep_forever()
    except trio.TooSlowError:
        sys.exit("failed: not everybody came in time")
    except Failed as error:
        sys.exit(f"failed: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is sudden death, with no cleanup.
    trio.run(main, int(sys.argv[1]))
