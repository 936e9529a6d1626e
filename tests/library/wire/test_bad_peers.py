"""Peers that break the protocol, speak another version of it, or send text that is not tame."""

import pytest
import trio

from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import (
    ASSEMBLED,
    JOIN,
    SEATED,
    connect,
    finishing,
    posing_as_leader,
    serving,
    take_seat,
)
from trio_replica import AssemblyTimeout, Dropped, JoinRefused, RankLost
from trio_replica.testing import open_simulation

BARRIER = {"type": "call", "op": "barrier"}
BREAKS = {
    "not JSON": [b"hello\n"],
    "not UTF-8": [b'{"type": "leave", "kind": "\xff"}\n'],
    "half a surrogate": [b'{"type": "leave", "kind": "raised", "detail": "\\ud800"}\n'],
    "no object": [b"[]\n"],
    "no type": [{}],
    "unknown type": [{"type": "reboot"}],
    "wrong field": [{"type": "ping", "token": "one"}],
    "infinite": [b'{"type": "hush", "seconds": 1e999}\n'],
    "second join": [JOIN],
    "second welcome": [SEATED],
    "second assembly": [ASSEMBLED],
    "answer to nothing": [{"type": "result"}],
    "two calls": [BARRIER, BARRIER],
    "no such root": [{"type": "call", "op": "broadcast", "root": 3}],
    "too deep": [b'{"type": "call", "op": "all_gather", "value": %s}\n' % (b"[" * 65 + b"]" * 65)],
    "too much data": [{"type": "leave", "kind": "raised", "data": "x" * 65 * 1024}],
    "says all finished": [{"type": "leave", "kind": "finished", "detail": "trust me"}],
    "unknown reason": [{"type": "leave", "kind": "overheated", "detail": "97 C"}],
}
WORDS_IN_THE_DETAIL = {
    "not JSON": "unreadable",
    "second assembly": "assembled",
    "two calls": "second call",
    "no such root": "root",
    "says all finished": "trust me",
    "unknown reason": "97 C",
}


@pytest.mark.parametrize("kind", BREAKS)
async def test_a_worker_that_breaks_the_protocol_ends_the_replica(autojump_clock, kind):
    async with open_simulation(3) as sim:
        nodes = [sim.start(rank, serving()) for rank in (0, 2)]
        await (await take_seat(sim)).send(*BREAKS[kind])
        for node in nodes:
            with pytest.raises(RankLost, match=r"rank 1 \(raw, pid 7\) broke") as lost:
                await node.wait()
            assert (lost.value.rank, lost.value.reason) == (1, "protocol")
            assert WORDS_IN_THE_DETAIL.get(kind, "") in lost.value.detail


@pytest.mark.parametrize("kind", BREAKS)
async def test_a_leader_that_breaks_the_protocol_ends_the_replica(kind):
    async with posing_as_leader(lambda peer: peer.send(SEATED, ASSEMBLED, *BREAKS[kind])) as addr:
        with pytest.raises(RankLost) as lost:
            await serving(addr=addr, rank=1, nnodes=3, secret=False)()
    assert (lost.value.rank, lost.value.reason) == (0, "protocol")


async def test_before_assembly_a_break_only_frees_the_seat(autojump_clock):
    events = []
    async with open_simulation(3) as sim:
        leader = sim.start(0, finishing(on_event=events.append))
        await (await connect(sim, JOIN | {"nnodes": 3}, BARRIER)).receive_all()
        sim.start(1, finishing()), sim.start(2, finishing())
        await leader.wait()
    assert [event.reason for event in events if isinstance(event, Dropped)] == ["protocol"]


@pytest.mark.parametrize("first", [JOIN, JOIN | {"rank": 0}, {"type": "query", "version": 1}, {}])
async def test_a_peer_without_a_seat_cannot_end_the_replica(autojump_clock, first):
    async with open_simulation(2) as sim:
        nodes = [sim.start(rank, serving()) for rank in range(2)]
        await sim.assembled()
        for message in {"type": "leave", "kind": "shutdown"}, BARRIER, b"junk\n":
            await (await connect(sim, first, message)).receive_all()
        await trio.sleep(30)
        assert all(node.running for node in nodes)


@pytest.mark.parametrize("secret", [None, "shared"])
@pytest.mark.parametrize("opening", [JOIN | {"version": 2}, {"type": "knock", "version": 2}])
async def test_a_leader_refuses_another_version_naming_both(autojump_clock, opening, secret):
    async with open_simulation(2) as sim:
        sim.start(0, serving(secret=secret))
        (answer,) = await (await connect(sim, opening)).receive_all()
    assert (answer["type"], answer["reason"]) == ("refused", "version")
    assert "leader speaks protocol version 1 and the worker version 2" in answer["detail"]


@pytest.mark.parametrize("secret", [None, "shared"])
@pytest.mark.parametrize("answer", [SEATED | {"version": 2}, {"type": "who", "version": 2}])
async def test_a_worker_refuses_another_version_naming_both(answer, secret):
    async with posing_as_leader(lambda peer: peer.send(answer)) as addr:
        with pytest.raises(JoinRefused, match="version 2 and the worker version 1") as refusal:
            await serving(addr=addr, rank=1, nnodes=2, secret=secret or False)()
    assert refusal.value.reason == "version"


WILD = "WILD\x1b[2J\r\nforged\x9b\u2028\u202e\x00%s{0}"


def assert_tame(error, log):
    assert "WILD" in str(error)
    assert all(line.isprintable() for line in str(error).split("\n  "))
    for record in log.records:
        texts = [fact for fact in vars(record).values() if isinstance(fact, str)]
        assert all(text.isprintable() for text in [record.getMessage(), *texts])


@pytest.mark.parametrize(
    "message",
    [
        {"type": "leave", "kind": "raised", "detail": WILD},
        {"type": "leave", "kind": "silent", "detail": WILD},
        {"type": "leave", "kind": WILD, "detail": WILD},
        {"type": "call", "op": WILD},
        {"type": WILD},
    ],
)
async def test_a_members_text_stays_text(autojump_clock, log, message):
    async with open_simulation(3) as sim:
        nodes = [sim.start(rank, serving()) for rank in (0, 2)]
        await (await take_seat(sim, host=WILD)).send(message)
        for node in nodes:
            with pytest.raises(RankLost) as lost:
                await node.wait()
            assert_tame(lost.value, log)
    assert all(line.isprintable() for line in sim.diagram().split("\n"))


async def test_a_misfits_text_stays_text(autojump_clock, log):
    join = JOIN | {"nnodes": 3, "host": WILD}
    async with open_simulation(3) as sim:
        leader = sim.start(0, serving(timeout=10))
        for messages in (
            [join | {"name": WILD}],
            [join | {"config": {WILD: WILD}}],
            [join, {"type": "leave", "kind": "left", "detail": WILD}],
            [WILD.encode()],
        ):
            await (await connect(sim, *messages)).receive_all()
        with pytest.raises(AssemblyTimeout) as timeout:
            await leader.wait()
    assert_tame(timeout.value, log)


END = {"type": "end", "kind": WILD, "rank": 0, "host": WILD, "pid": 1, "detail": WILD}


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([{"type": "refused", "version": 1, "reason": WILD, "detail": WILD}], JoinRefused),
        ([SEATED, {"type": "timed_out", "missing": [[2, 2]], "notes": [WILD]}], AssemblyTimeout),
        ([SEATED | {"host": WILD}, ASSEMBLED | {"id": WILD}, END], RankLost),
    ],
)
async def test_a_leaders_text_stays_text(log, messages, error):
    async def lead(peer):
        await peer.send(*messages[:2])
        if messages[2:]:
            await peer.receive(), await peer.receive()  # Its join, and its call.
            await peer.send(*messages[2:])

    async with posing_as_leader(lead) as addr:
        with pytest.raises(error) as raised:
            await finishing(addr=addr, rank=1, nnodes=3, secret=False)()
    assert_tame(raised.value, log)
