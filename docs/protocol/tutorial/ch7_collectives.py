"""Chapter 7: collectives and the secret. Usage: python ch7_collectives.py RANK [skip]"""

import hmac
import json
import os
import secrets
import signal
import sys

import ch5_ending
import trio
from ch2_liveness import NNODES, Failed, dial
from ch4_silence import JOINS, open_link

SECRET = os.environ.get("SECRET", "swordfish").encode()
MATCH_BY_NAME = os.environ.get("MATCH") == "name"  # The mistake that the chapter begins with.


def proof(side, join, challenge):
    mac = hmac.digest(SECRET, f"{side} {join} {challenge}".encode(), "sha256")
    return f"proof {mac.hex()}"


def same(line, expected):
    return hmac.compare_digest(line.encode(), expected.encode())


async def next_line(link):
    """Return the next line that is not a beat, or "" if the peer is lost."""
    while (line := await link.receive()) == "beat":
        pass
    return line or ""


class Replica(ch5_ending.Replica):
    def __init__(self, rank):
        super().__init__(rank)
        self.turns = {}
        self.inbox, self.results = trio.open_memory_channel(1)

    # Collectives

    async def barrier(self):
        await self.call("barrier")

    async def all_gather(self, value):
        return await self.call("all_gather", value)

    async def finish(self):
        await self.call("finish")  # Its answer is the verdict, which cancels the block.

    async def call(self, name, value=None):
        self.tell_leader(f"call {name} {json.dumps(value)}")
        return json.loads(await self.results.receive())

    def hear(self, rank, line):
        if not line.startswith("call "):
            return super().hear(rank, line)
        _, name, value = line.split(" ", 2)
        turn = self.turns.setdefault(name if MATCH_BY_NAME else "any", {})
        turn[rank] = name, json.loads(value)
        if len(turn) == NNODES:
            self.answer([turn.pop(caller) for caller in range(NNODES)])

    def answer(self, calls):
        names, values = zip(*calls, strict=True)
        if len(set(names)) > 1:
            self.end(f"the ranks called {', '.join(names)}")
        elif names[0] == "finish":
            self.end("finished")
        else:
            result = json.dumps(values)
            for link in self.seats.values():
                link.send(f"result {result}")
            self.inbox.send_nowait(result)

    # The secret

    async def admit(self, stream):
        async with open_link(stream) as link:
            join = await next_line(link)
            rank = JOINS.get(join.rpartition(" ")[0])
            if rank is None or not await self.check_worker(link, join) or self.assembled.is_set():
                return
            if rank in self.seats:
                link.send(f"end there is another rank {rank}")
                await link.receive()
            else:
                await self.watch(rank, link)

    async def check_worker(self, link, join):
        challenge = f"challenge {secrets.token_hex(16)}"
        link.send(challenge)
        if same(await next_line(link), proof("worker", join, challenge)):
            link.send(proof("leader", join, challenge))
            return True
        print("refused a stranger")
        link.send("refused")
        await link.receive()
        return False

    async def check_leader(self, link):
        join = f"join {self.rank} {secrets.token_hex(16)}"
        link.send(join)
        challenge = await next_line(link)
        link.send(proof("worker", join, challenge))
        answer = await next_line(link)
        if answer and not same(answer, proof("leader", join, challenge)):
            self.end("the leader's secret is not ours")
        return answer and self.verdict is None

    async def follow(self):
        while self.verdict is None:
            async with open_link(await dial()) as self.leader:
                if await self.check_leader(self.leader):
                    await self.listen_to_leader()
            await trio.sleep(0.25)

    async def listen_to_leader(self):
        while line := await self.leader.receive():
            word, _, rest = line.partition(" ")
            if word == "go":
                self.assembled.set()
            elif word == "result":
                self.inbox.send_nowait(rest)
            elif word == "end":
                return self.end(rest)
        if self.assembled.is_set():
            self.end(f"rank 0 {self.leader.fate}")


async def main(rank, mistake=None):
    try:
        async with ch5_ending.open_replica(rank, Replica) as replica:
            await trio.sleep(rank)
            print("my part is loaded")
            if mistake != "skip":
                await replica.barrier()
            ports = await replica.all_gather(8000 + rank)
            print(f"the ports are {ports}")
            await replica.finish()
    except trio.TooSlowError:
        sys.exit("failed: not everybody came in time")
    except Failed as error:
        sys.exit(f"failed: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is sudden death, with no cleanup.
    trio.run(main, int(sys.argv[1]), *sys.argv[2:])
