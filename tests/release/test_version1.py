"""Today's leader and today's workers still speak version 1, as recorded in version1/.

The recordings stand for releases that are out in the world. Never edit or regenerate them: if a
test here fails, the code has broken the protocol. Each line is a time, who sent it to whom, and
the bytes. One host runs today's code, and its peers are played back.
"""

import contextlib
import json
import math
from pathlib import Path

import pytest
import trio

from trio_replica import (
    AssemblyTimeout,
    CollectiveMismatch,
    Ending,
    JoinRefused,
    LeaderUnreachable,
    RankLost,
    open_replica,
    query_status,
)
from trio_replica._net.seam import simulated_network
from trio_replica.testing import open_simulation
from trio_replica.testing._stream import Stream

RECORDINGS = Path(__file__).with_name("version1")
LEADER, PORT = "node0", 29600
ADDR = f"{LEADER}:{PORT}"
HANGS_UP = "(hangs up)"
SECRET = "sésame"
# The specification leaves these free: when such a message is sent, and what such a field holds.
UNSCHEDULED = ("beat", "ping", "roll")
FREE_FIELDS = ("detail", "notes", "last_word")


# What each host ran.


async def plain(rank):
    terms = {"name": "job-7", "config": {"dtype": "bf16"}, "attempt": 2 * rank}
    async with open_replica(ADDR, rank=rank, nnodes=2, **terms) as replica:
        assert replica.attempt == 2
        await replica.barrier()
        assert await replica.broadcast({"ü": [1.5, None]}, root=1) == {"ü": [1.5, None]}
        assert await replica.all_gather(rank) == [0, 1]
        with pytest.raises(CollectiveMismatch):
            await (replica.all_gather("x") if rank else replica.barrier())
        with pytest.raises(ValueError, match="limit"):
            await replica.all_gather("x" * 2**21 if rank else "")
        await trio.sleep(4 * rank)
        async with replica.allow_silence(60):
            await trio.sleep(3)
        if rank:
            replica.request_stop("SIGTERM")
        assert await replica.stop_requested() == "SIGTERM"
        await replica.finish()
    assert replica.ending == Ending("finished", 1, "")


async def failing(rank):
    with pytest.raises(RankLost) as caught:
        async with open_replica(ADDR, rank=rank, nnodes=2, secret=SECRET) as replica:
            await trio.sleep(1 if rank else 60)
            replica.fail("out of memory", data={"gpu": 3})
    lost = caught.value
    assert (lost.rank, lost.reason, lost.host) == (1, "raised", "node1")
    assert (lost.detail, lost.data) == ("out of memory", {"gpu": 3})


async def observer():
    status = await query_status(ADDR, secret=SECRET)
    assert (status.state, [seat.host for seat in status.ranks]) == ("running", ["node0", "node1"])


async def refused(reason, **settings):
    with pytest.raises(JoinRefused) as caught:
        async with open_replica(ADDR, rank=1, nnodes=2, **settings):
            pass
    assert caught.value.reason == reason


async def waiting(rank, timeout):
    with pytest.raises(AssemblyTimeout) as caught:
        async with open_replica(ADDR, rank=rank, nnodes=4, timeout=timeout):
            pass
    assert caught.value.missing == (3,)


async def shut_down(rank):
    async with open_replica(ADDR, rank=rank, nnodes=2) as replica:
        await trio.sleep_until(60 if rank else 0.3035)  # While the latecomer's claim is open.
        replica.shutdown("done")
    assert replica.ending == Ending("shutdown", 0, "done")


async def latecomer():
    with pytest.raises(LeaderUnreachable):
        async with open_replica(ADDR, rank=1, nnodes=2, timeout=1):
            pass


# For each recording, its hosts. They started in this order, 0.1 s apart.
CASTS = {
    "plain": {LEADER: lambda: plain(0), "node1": lambda: plain(1)},
    "secret": {
        LEADER: lambda: failing(0),
        "node1": lambda: failing(1),
        "observer": observer,
        "stranger": lambda: refused("secret", secret="guess"),
    },
    "deadline": {
        LEADER: lambda: waiting(0, timeout=3),
        "node1": lambda: waiting(1, timeout=2),
        "node2": lambda: waiting(2, timeout=60),
    },
    "claims": {
        LEADER: lambda: shut_down(0),
        "node1": lambda: shut_down(1),
        "twin": lambda: refused("duplicate"),
        "latecomer": latecomer,
    },
}


def read_recording(name):
    lines = (RECORDINGS / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split(maxsplit=4) for line in lines if not line.startswith("#"))
    return [(float(time), sender, receiver, text) for time, sender, _, receiver, text in rows]


def assert_says_the_same(today, recorded):
    """Fields may have been added since."""
    assert type(today) is type(recorded)
    if isinstance(recorded, dict):
        for name in recorded.keys() - FREE_FIELDS:
            assert_says_the_same(today[name], recorded[name])
    elif isinstance(recorded, list):
        for pair in zip(today, recorded, strict=True):
            assert_says_the_same(*pair)
    else:
        assert today == (pytest.approx(recorded) if isinstance(recorded, float) else recorded)


async def connect(me):
    network = simulated_network.get()
    if me != LEADER:
        return Stream(await network.dial(LEADER, PORT))
    with contextlib.closing(network.listen("", PORT, 1)) as listener:
        await listener.wait_acceptable()
        return Stream(listener.accept_nowait())


async def play_back(me, peer, recording):
    stream, sending = await connect(me), trio.StrictFIFOLock()
    to_check, heard = trio.open_memory_channel(math.inf)

    async def say(text):
        async with sending:
            await (stream.send_eof() if text == HANGS_UP else stream.send_all(f"{text}\n".encode()))

    async def listen():
        line = b""
        while byte := await stream.receive_some(1):
            line += byte
            if byte == b"\n":
                message, line = json.loads(line), b""
                if message["type"] == "ping":
                    await say(json.dumps({"type": "pong", "token": message["token"]}))
                elif message["type"] not in UNSCHEDULED:
                    to_check.send_nowait(message)
        to_check.send_nowait(HANGS_UP)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(listen)
        for time, *ends, text in recording:
            recorded = text if text == HANGS_UP else json.loads(text)
            tag = text if text == HANGS_UP else recorded["type"]
            if ends == [me, peer] and tag != "pong":  # Those answer today's pings, above.
                await trio.sleep_until(time)
                await say(text)
            elif ends == [peer, me] and tag not in UNSCHEDULED:
                assert_says_the_same(await heard.receive(), recorded)


async def run_today(host, program, recording):
    """Run `program` with the pid and the random numbers that `host` had in the recording."""
    said = [json.loads(text) for _, sender, _, text in recording if sender == host and "{" in text]
    randoms = iter(
        message.get("nonce") or message["id"]
        for message in said
        if message["type"] in ("hello", "challenge", "assembled")
    )
    network = simulated_network.get()
    network.random_hex = lambda nbytes: next(randoms)
    network.pid = next((message["pid"] for message in said if "pid" in message), network.pid)
    await program()


@pytest.mark.parametrize(
    ("name", "today"), [(name, host) for name, cast in CASTS.items() for host in cast]
)
async def test_today_speaks_with_the_recording(name, today, autojump_clock):
    recording, nodes = read_recording(name), []
    async with open_simulation(1, latency=0.001) as sim:
        for host, program in CASTS[name].items():
            if host == today:
                nodes.append(sim.start(0, run_today, host, program, recording, host=host))
            elif LEADER in (host, today):
                nodes.append(sim.start(0, play_back, host, today, recording, host=host))
            await trio.sleep(0.1)
        for node in nodes:
            await node.wait()
