"""One process of a replica that mixes versions. It uses only what the release made public.

The first argument is `cli`, followed by a command line, or a JSON object of orders. Each report
is a line of standard output: a word, then JSON.
"""

import hashlib
import json
import os
import runpy
import ssl
import sys
import time
from dataclasses import asdict

import trio

import trio_replica
from trio_replica import (
    AssemblyTimeout,
    CollectiveMismatch,
    JoinRefused,
    RankLost,
    ReplicaError,
    open_replica,
    query_status,
)

BLOCKED_SECONDS = 5


def report(word, value):
    print(word, json.dumps(value), flush=True)


def large_value(rank, size):
    return f"{rank}é\n" + "x" * size


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


# What the ranks do once assembled. `acts` is true on one of them.


async def finish(replica, acts):
    await replica.finish()


async def idle(replica, acts):
    await trio.sleep_forever()


async def collectives(replica, acts):
    rank, ranks = replica.rank, range(replica.nnodes)
    await replica.barrier()
    report("gathered", await replica.all_gather({"rank": rank, "odd": [None, 2**70, 0.1, "é\n"]}))
    report("broadcast", [await replica.broadcast(f"from {rank}", root=root) for root in ranks])
    large = [await replica.broadcast(large_value(rank, 1_000_000), root=root) for root in ranks]
    large.append(await replica.all_gather(large_value(rank, 300_000)))
    report("large", digest(large))
    try:
        await replica.all_gather(large_value(rank, 400_000))
    except ValueError:
        report("oversize", True)
    try:
        await (replica.barrier() if acts else replica.all_gather(0))
    except CollectiveMismatch:
        report("mismatch", True)
    await replica.finish()


async def new_features(replica, acts):
    """The release has none of these, so its ranks only take part in the collectives."""
    if hasattr(replica, "channel"):
        tried = {}
        calls = {
            "members": replica.members,
            "to all": lambda: replica.channel("c").send("hello"),
            "to ranks 0 and 2": lambda: replica.channel("c").send("hello", to=[0, 2]),
        }
        for name, call in calls.items():
            try:
                result = await call()
                tried[name] = result and [[member.pid, member.address] for member in result]
            except ReplicaError as error:
                tried[name] = str(error)
        report("tried", tried)
    await replica.barrier()
    await replica.finish()


async def block_with_notice(replica, acts):
    if acts:
        async with replica.allow_silence(60):
            time.sleep(BLOCKED_SECONDS)  # noqa: ASYNC251
    await replica.barrier()
    await replica.finish()


async def block_without_notice(replica, acts):
    await replica.barrier()
    if acts:
        await trio.sleep(0.5)  # A leader has yet to send the others the barrier's result.
        time.sleep(600)  # noqa: ASYNC251
    await trio.sleep_forever()


async def request_stop(replica, acts):
    if acts:
        replica.request_stop("time to drain")
    report("stop", await replica.stop_requested())
    await replica.finish()


async def shutdown(replica, acts):
    await replica.barrier()
    if acts:
        replica.shutdown("all done")
    await trio.sleep_forever()


async def fail(replica, acts):
    await replica.barrier()
    if acts:
        replica.fail("the engine exited", data={"code": 3})
    await trio.sleep_forever()


async def raise_error(replica, acts):
    await replica.barrier()
    if acts:
        raise MemoryError("no room")
    await trio.sleep_forever()


def tls_context(folder, *, is_leader):
    if folder is None:
        return None
    purpose = ssl.Purpose.CLIENT_AUTH if is_leader else ssl.Purpose.SERVER_AUTH
    context = ssl.create_default_context(purpose, cafile=f"{folder}/ca.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(f"{folder}/node.pem")
    return context


async def take_part(body, acts=False, tls=None, **settings):
    replica = None
    try:
        async with open_replica(
            **settings,
            tls=tls_context(tls, is_leader=settings["rank"] == 0),
            on_event=lambda event: report(type(event).__name__, asdict(event)),
        ) as replica:
            report("entered", {"id": replica.id, "attempt": replica.attempt})
            await globals()[body](replica, acts)
    except RankLost as lost:
        names = "rank", "reason", "detail", "data", "pid"
        report("outcome", {"error": "RankLost"} | {name: getattr(lost, name) for name in names})
    except JoinRefused as refused:
        report("outcome", {"error": "JoinRefused", "reason": refused.reason})
    except AssemblyTimeout as timeout:
        report("outcome", {"error": type(timeout).__name__, "missing": timeout.missing})
    except ReplicaError as error:
        report("outcome", {"error": "ReplicaError", "message": str(error)})
    except MemoryError:
        report("outcome", {"error": "MemoryError"})
    else:
        report("outcome", {"error": None} | asdict(replica.ending))


async def ask(addr, secret=None, tls=None):
    context = tls_context(tls, is_leader=False)
    report("outcome", asdict(await query_status(addr, secret=secret, tls=context, timeout=60)))


def main():
    report("imported", os.path.dirname(trio_replica.__file__))
    if sys.argv[1] == "cli":
        del sys.argv[1]
        runpy.run_module("trio_replica", run_name="__main__")
    else:
        orders = json.loads(sys.argv[1])
        trio.run(lambda: (take_part if "body" in orders else ask)(**orders))


if __name__ == "__main__":
    main()
