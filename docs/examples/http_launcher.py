"""Run this on every node: python http_launcher.py CORPUS STATE_FILE HOST:PORT

Each rank holds a shard of the corpus. On the leader, GET /count/WORD counts a word in all shards,
and gives the answer a serial number that is never used again. On any node, GET /health says
whether that node is serving. SIGTERM on any node drains all.
"""

import json
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from signal import SIGTERM

import hypercorn.trio
import trio

from trio_replica import RankLost, run_replica

DRAIN_SECONDS = 30
UNAVAILABLE = 503, {"error": "not serving, try again"}


async def main(corpus, state_file, bind):
    service = Service(corpus, Path(state_file))
    config = hypercorn.Config.from_mapping(bind=bind, loglevel="WARNING")
    stop, stopped = trio.Event(), trio.Event()
    serve_http = partial(hypercorn.trio.serve, service.app, config, shutdown_trigger=stopped.wait)
    with trio.open_signal_receiver(SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(set_on_signal, signals, stop)
            # The server runs outside the attempts, so its port stays open between them. Also,
            # hypercorn shields its sends: inside, a client that stopped reading would hold up
            # the restart.
            async with trio.open_nursery() as server:
                await server.start(serve_http)
                await run_replica(service.attempt, max_restarts=3, stop=stop)
                stopped.set()
            nursery.cancel_scope.cancel()


async def set_on_signal(signals, stop):
    async for _ in signals:
        stop.set()


class Service:
    """What a node keeps from one attempt to the next."""

    def __init__(self, corpus, state_file):
        self.corpus = corpus
        self.state_file = state_file
        self.state_lock = trio.Lock()
        self.replica = None  # Set only while this node takes requests.
        self.in_flight = 0

    async def attempt(self, replica):
        # With spares, a node may have another rank than last time, so it loads its shard anew.
        shard = await load_shard(self.corpus, replica.rank, replica.nnodes)
        await replica.barrier()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve_shard, shard, replica.channel("count"), nursery)
            self.replica = replica
            try:
                await replica.stop_requested()
            finally:
                self.replica = None
            if replica.is_leader:  # The workers run on, since the requests in flight need them.
                with trio.move_on_after(DRAIN_SECONDS):
                    while self.in_flight:  # noqa: ASYNC110
                        await trio.sleep(0.1)
                replica.shutdown("drained")

    async def app(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for event in "startup", "shutdown":
                await receive()
                await send({"type": f"lifespan.{event}.complete"})
            return
        self.in_flight += 1
        try:
            status, body = await self.respond(scope["path"])
        finally:
            self.in_flight -= 1
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps(body).encode()})

    async def respond(self, path):
        replica = self.replica
        if replica is None:
            return UNAVAILABLE
        if path == "/health":
            return 200, {"rank": replica.rank}
        if not (replica.is_leader and path.startswith("/count/")):
            return 404, {"error": "not found"}
        word = path.removeprefix("/count/")
        try:
            parts = await replica.channel("count").ask(word, to=range(replica.nnodes))
        except (RankLost, trio.ClosedResourceError):
            # This task is outside the block, so the replica's end raises here and cancels nothing.
            return UNAVAILABLE
        async with self.state_lock:
            serial = await trio.to_thread.run_sync(next_serial, self.state_file)
        return 200, {"count": sum(parts.values()), "serial": serial}


async def load_shard(corpus, rank, nnodes):
    await trio.sleep(1)  # This stands for a real load, such as that of a model's weights.
    words = (await trio.Path(corpus).read_text()).split()
    return Counter(words[rank::nnodes])


async def serve_shard(shard, channel, nursery):
    async def answer(message):
        await trio.sleep(0.5)  # This stands for real work.
        await message.reply(shard[message.value])

    async for message in channel:
        nursery.start_soon(answer, message)


def next_serial(state_file):
    """Only the leader calls this, so the nodes may share a file system."""
    serial = 1
    if state_file.exists():
        serial = json.loads(state_file.read_text())["serial"] + 1
    # A rename is atomic, so a crash leaves the old state or the new one, and never half of one.
    temporary = state_file.with_name(state_file.name + ".tmp")
    with temporary.open("w") as file:
        json.dump({"serial": serial}, file)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(state_file)
    # The rename survives a power cut only once the directory is on disk too.
    directory = os.open(state_file.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    return serial


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    trio.run(main, *sys.argv[1:])
