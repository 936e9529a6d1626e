"""Chapter 5: ending. Usage: python ch5_ending.py RANK [SECONDS_OF_WORK [shutdown | raise]]"""

import math
import signal
import sys
from contextlib import asynccontextmanager

import trio
from ch2_liveness import HOST, NNODES, PORT, TIMEOUT, Failed, dial
from ch4_silence import JOINS, open_link


class Replica:
    def __init__(self, rank):
        self.rank = rank
        self.seats = {}
        self.finished = set()
        self.assembled = trio.Event()
        self.all_told = trio.Event()
        self.block = trio.CancelScope()
        self.verdict = None

    async def finish(self):
        self.tell_leader("finish")
        await trio.sleep_forever()  # Until the verdict, good or bad, cancels the block.

    def shutdown(self):
        self.tell_leader("leave shutdown")

    def tell_leader(self, line):
        if self.rank == 0:
            self.hear(0, line)
        else:
            self.leader.send(line)

    def hear(self, rank, line):
        if line == "finish":
            self.finished.add(rank)
            if len(self.finished) == NNODES:
                self.end("finished")
        elif line.startswith("leave "):
            self.end(line.removeprefix("leave "))

    def end(self, verdict):
        if self.verdict is None:  # The first cause is the only one.
            self.verdict = verdict
            for link in self.seats.values():
                link.send(f"end {verdict}")
            self.block.cancel()
        if not self.seats:
            self.all_told.set()

    async def lead(self):
        await trio.serve_listeners(self.admit, await trio.open_tcp_listeners(PORT, host=HOST))

    async def admit(self, stream):
        async with open_link(stream) as link:
            rank = JOINS.get(await link.receive())
            if rank is None or self.assembled.is_set():
                return  # A latecomer dials again, and finds the next replica.
            if rank in self.seats:
                link.send(f"end there is another rank {rank}")
                await link.receive()
            else:
                await self.watch(rank, link)

    async def watch(self, rank, link):
        self.seats[rank] = link
        if len(self.seats) == NNODES - 1:
            for seated in self.seats.values():
                seated.send("go")
            self.assembled.set()
        while line := await link.receive():
            self.hear(rank, line)
        del self.seats[rank]
        if self.assembled.is_set():
            self.end(f"rank {rank} {link.fate}")

    async def follow(self):
        while True:
            async with open_link(await dial()) as self.leader:
                self.leader.send(f"join {self.rank}")
                while line := await self.leader.receive():
                    if line == "go":
                        self.assembled.set()
                    elif line.startswith("end "):
                        return self.end(line.removeprefix("end "))
                if self.assembled.is_set():
                    return self.end(f"rank 0 {self.leader.fate}")
            await trio.sleep(0.25)


@asynccontextmanager
async def open_replica(rank, kind=Replica):  # Chapter 7 passes a subclass.
    replica = kind(rank)
    with trio.fail_after(TIMEOUT) as assembly:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.lead if rank == 0 else replica.follow)
            with replica.block:
                await replica.assembled.wait()
                assembly.deadline = math.inf
                try:
                    yield replica
                    replica.tell_leader(f"leave rank {rank} left early")
                except Exception as error:
                    replica.tell_leader(f"leave rank {rank} raised {error!r:.200}")
            with trio.move_on_after(1):  # Even a goodbye needs a deadline.
                await replica.all_told.wait()
            nursery.cancel_scope.cancel()
    if replica.verdict not in ("finished", "shutdown"):
        raise Failed(replica.verdict or "rank 0 gave no verdict")


async def main(rank, seconds=math.inf, then="finish"):
    for attempt in range(3):
        try:
            async with open_replica(rank) as replica:
                print("working" if attempt == 0 else "working again")
                await trio.sleep(float(seconds))
                if then == "raise":
                    raise MemoryError("no room for the weights")
                if then == "shutdown":
                    replica.shutdown()
                print("my work is done")
                await replica.finish()
            return print(f"the verdict is: {replica.verdict}")
        except trio.TooSlowError:
            sys.exit("failed: not everybody came in time")
        except Failed as error:
            print(f"failed: {error}")
    sys.exit("giving up")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is sudden death, with no cleanup.
    trio.run(main, int(sys.argv[1]), *sys.argv[2:])
