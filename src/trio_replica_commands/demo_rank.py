"""One process of `trio-replica demo`. Its orders come on stdin and its reports go to stdout."""

import logging
import os
import sys
import threading
import time

import msgspec
import trio

from trio_replica import AssemblyTimeout, Event, Listening, RankLost, ReplicaError, open_replica


class Orders(msgspec.Struct):
    addr: str
    rank: int
    nnodes: int
    timeout: float
    silence_timeout: float
    secret: str
    finish: bool


class Milestone(msgspec.Struct, tag=True, kw_only=True):
    # All the processes are on one machine, so they share this clock.
    at: float = msgspec.field(default_factory=time.monotonic)


class Ready(Milestone):
    pass


class Bound(Milestone):
    addr: str


class Gathered(Milestone):
    replica_id: str
    pids: list[int]


class LeftBlock(Milestone):
    """How the block ended: with `finish()`, or with an error that blames some ranks."""

    message: str
    kind: str
    blamed: tuple[int, ...] = ()


def report(message: Milestone) -> None:
    try:
        os.write(sys.stdout.fileno(), msgspec.json.encode(message) + b"\n")
    except BrokenPipeError:
        os._exit(1)  # The demo is gone.


def report_address(event: Event) -> None:
    if isinstance(event, Listening):
        report(Bound(event.addr))


async def take_part(orders: Orders) -> LeftBlock:
    try:
        async with open_replica(
            orders.addr,
            rank=orders.rank,
            nnodes=orders.nnodes,
            timeout=orders.timeout,
            silence_timeout=orders.silence_timeout,
            name="demo",
            secret=orders.secret,
            on_event=report_address,
        ) as replica:
            report(Gathered(replica.id, await replica.all_gather(os.getpid())))
            if not orders.finish:
                await trio.sleep_forever()  # Sends nothing and checks nothing, yet is stopped.
            await replica.finish()
    except RankLost as lost:
        return LeftBlock(f"RankLost: {lost}", lost.reason.value, (lost.rank,))
    except AssemblyTimeout as error:
        return LeftBlock(f"{type(error).__name__}: {error}", type(error).__name__, error.missing)
    except ReplicaError as error:
        return LeftBlock(f"{type(error).__name__}: {error}", type(error).__name__)
    return LeftBlock("finished", "finished")


def exit_with_the_demo() -> None:
    """Only the demo holds the other end of stdin, so it closes however the demo dies."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)


def main() -> None:
    logging.getLogger("trio_replica").addHandler(logging.NullHandler())
    # Python's start-up is over, so no deadline and no figure includes it.
    report(Ready())
    line = sys.stdin.buffer.readline()
    if not line:
        sys.exit(1)
    threading.Thread(target=exit_with_the_demo, daemon=True).start()
    outcome = trio.run(take_part, msgspec.json.decode(line, type=Orders))
    report(outcome)
    sys.exit(0 if outcome.kind == "finished" else 1)


if __name__ == "__main__":
    main()
