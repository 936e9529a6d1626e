import hmac
import json
import pickle
import traceback
from functools import partial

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
)
from trio_replica import Joined, JoinRefused, open_replica, query_status
from trio_replica.testing import open_simulation

SECRET = "correct horse"
HELLO = {"type": "hello", "version": 1, "nonce": "a" * 32, "rank": 1}
CHALLENGE = {"type": "challenge", "version": 1, "nonce": "b" * 32}
QUERY = {"type": "query", "version": 1}


def proof(side, hello, challenge):
    claim = hello.get("rank", "observer")
    text = f"trio-replica 1 {side} {claim} {hello['nonce']} {challenge['nonce']}"
    return {"type": "proof", "mac": hmac.new(SECRET.encode(), text.encode(), "sha256").hexdigest()}


def sent_by(sim, host):
    lines = [entry.text for entry in sim.trace if entry.kind == "send" and entry.host == host]
    return [json.loads(line) for line in lines]


async def assert_refused(peer):
    last = (await peer.receive_all())[-1]
    assert (last["type"], last["reason"]) == ("refused", "secret")


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, SECRET), ("pâté", "pâté".encode())])
async def test_the_same_secret_assembles(autojump_clock, ours, theirs):
    async with open_simulation(2) as sim:
        leader, worker = (
            sim.start(0, finishing(secret=ours)),
            sim.start(1, finishing(secret=theirs)),
        )
        assert await leader.wait() == await worker.wait()


@pytest.mark.parametrize(
    ("leaders", "workers", "cause"),
    [
        (SECRET, None, "the leader has a secret and the worker none"),
        (None, SECRET, "the worker has a secret and the leader none"),
        (SECRET, SECRET + " ", "the worker's secret is not the leader's"),
    ],
)
async def test_a_misfit_is_refused_and_the_leader_waits_on(
    autojump_clock, log, leaders, workers, cause
):
    events = []
    async with open_simulation(2) as sim:
        leader = sim.start(0, finishing(secret=leaders, on_event=events.append))
        with pytest.raises(JoinRefused, match=cause) as refusal:
            await sim.start(1, finishing(secret=workers)).wait()
        assert refusal.value.reason == "secret"
        assert trio.current_time() < 1
        sim.start(1, finishing(secret=leaders))
        await leader.wait()
    assert cause in log.text
    shown = [*traceback.format_exception(refusal.value), events, sim.trace, *map(vars, log.records)]
    assert SECRET not in repr(shown) and SECRET.encode().hex() not in repr(shown)


async def test_no_repr_shows_the_secret():
    async with open_replica("", secret=SECRET) as replica:
        assert SECRET not in repr([replica, replica.rendezvous, replica._session.settings])


@pytest.mark.parametrize("secret", ["", b"", [SECRET], bytearray(SECRET.encode())])
async def test_an_unusable_secret_is_an_error_that_does_not_show_it(secret):
    with pytest.raises((TypeError, ValueError), match="secret") as error:
        await finishing(addr="", secret=secret)()
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    "messages",
    [
        [JOIN | {"nnodes": 3}],
        [JOIN | {"version": 2}],
        [QUERY],
        [HELLO, QUERY],
        [HELLO, JOIN],
        [HELLO, HELLO],
        [HELLO, {"type": "proof", "mac": "0" * 64}, JOIN],
        [{"type": "proof", "mac": "0" * 64}, JOIN],
        [{"type": "ping", "token": 1}],
    ],
)
async def test_a_stranger_learns_nothing(autojump_clock, messages):
    launcher = finishing(secret=SECRET, name="hidden-name", config={"hidden-key": "hidden-value"})
    async with open_simulation(3) as sim:
        sim.start(0, launcher), sim.start(1, launcher)
        await trio.sleep(0.5)
        answers = await (await connect(sim, *messages)).receive_all()
        assert {answer["type"] for answer in answers} <= {"challenge", "refused"}
        assert not any(word in str(answers) for word in ("hidden", "node", "pid"))
        await sim.start(2, launcher).wait()


async def test_the_documented_proof_gets_a_seat_and_the_leaders_proof(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(0, serving(secret=SECRET))
        peer = await connect(sim, HELLO)
        challenge = await peer.receive()
        await peer.send(proof("dialler", HELLO, challenge), JOIN)
        assert await peer.receive() == proof("leader", HELLO, challenge)
        assert (await peer.receive())["type"] == "seated"


async def test_a_recorded_handshake_cannot_be_replayed(autojump_clock):
    async with open_simulation(2) as sim:
        for node in [sim.start(rank, finishing(secret=SECRET)) for rank in range(2)]:
            await node.wait()
        recorded = sent_by(sim, "node1")[:3]
        assert [message["type"] for message in recorded] == ["hello", "proof", "join"]
        sim.start(0, serving(secret=SECRET))
        await assert_refused(await connect(sim, *recorded))


@pytest.mark.parametrize(
    ("said", "side", "proved", "request_"),
    [
        (1, "leader", 1, JOIN),
        (1, "dialler", 2, JOIN),
        (2, "dialler", 2, JOIN),
        (None, "dialler", None, JOIN),
        (1, "dialler", 1, QUERY),
    ],
    ids=["reflected", "hello altered", "join altered", "observer joins", "worker observes"],
)
async def test_a_proof_is_bound_to_its_role_and_rank(autojump_clock, said, side, proved, request_):
    def hello(rank):
        return {key: value for key, value in (HELLO | {"rank": rank}).items() if value is not None}

    async with open_simulation(2) as sim:
        sim.start(0, serving(secret=SECRET))
        peer = await connect(sim, hello(said))
        await peer.send(proof(side, hello(proved), await peer.receive()), request_)
        await assert_refused(peer)


@pytest.mark.parametrize("trick", ["reflect", "replay", "skip the challenge", "skip the proof"])
async def test_a_poser_is_refused_and_told_nothing(trick):
    heard, over = [], trio.Event()

    async def pose(peer):
        heard.append(await peer.receive())
        if trick != "skip the challenge":
            await peer.send(CHALLENGE)
            heard.append(await peer.receive())
        proofs = {"reflect": [heard[-1]], "replay": [proof("leader", HELLO, CHALLENGE)]}
        await peer.send(*proofs.get(trick, []), SEATED, ASSEMBLED)
        heard.extend(await peer.receive_all())
        over.set()

    async with posing_as_leader(pose) as addr:
        with pytest.raises(JoinRefused) as refusal:
            await serving(addr=addr, rank=1, nnodes=2, secret=SECRET, name="hidden")()
        await over.wait()
    assert refusal.value.reason == "secret"
    assert {message["type"] for message in heard} <= {"hello", "proof"}


async def test_a_pickle_is_not_loaded(autojump_clock, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    events = []
    async with open_simulation(2) as sim:
        sim.start(0, serving(on_event=events.append))
        assert await (await connect(sim, pickle.dumps(Payload()), b"\n")).receive_all() == []
    assert not (tmp_path / "loaded").exists()
    assert not any(isinstance(event, Joined) for event in events)


async def test_status_needs_the_secret(autojump_clock):
    async with open_simulation(2) as sim:
        sim.start(0, serving(secret=SECRET, name="job"))
        for guess in None, "a guess":
            with pytest.raises(JoinRefused, match="secret"):
                await sim.start(1, partial(query_status, "node0", secret=guess)).wait()
        status = await sim.start(1, partial(query_status, "node0", secret=SECRET)).wait()
        assert (status.name, status.missing) == ("job", (1,))


async def test_the_variable_is_the_default(monkeypatch):
    monkeypatch.setenv("TRIO_REPLICA_SECRET", SECRET)

    async def lead(peer):
        hello = await peer.receive()
        await peer.send(CHALLENGE)
        assert await peer.receive() == proof("dialler", hello, CHALLENGE)
        await peer.send(proof("leader", hello, CHALLENGE), SEATED, ASSEMBLED)

    async with posing_as_leader(lead) as addr, open_replica(addr, rank=1, nnodes=2) as replica:
        assert replica.id == ASSEMBLED["id"]
