"""A worker that does not belong fails at once, and the leader keeps waiting."""

import contextlib
import hmac

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.story import (
    ASSEMBLED,
    HOP,
    Rank,
    Wire,
    at,
    finish,
    results,
    seeded,
    simulate,
    start,
)
from trio_replica import AssemblyTimeout, BindError, JoinRefused, RefusalReason, Refused

pytestmark = seeded


@pytest.mark.parametrize(
    ("ours", "theirs", "reason", "words"),
    [
        ({}, {"nnodes": 3}, "nnodes", ["2 on the leader", "3 on the worker for seat 1"]),
        ({}, {"nnodes": 9, "rank": 8}, "nnodes", ["2 on the leader", "9 on the worker for seat 8"]),
        ({"name": "a"}, {"name": "b"}, "name", ["'a'", "'b'"]),
        ({"name": "a"}, {}, "name", ["'a'", "''"]),
        ({"config": {"tp": 8, "v": 1}}, {"config": {"tp": 4, "v": 1}}, "config", ["tp", "8", "4"]),
        ({"config": {"tp": 8}}, {}, "config", ["tp", "8", "unset"]),
        ({}, {"config": {"tp": None}}, "config", ["tp", "unset", "null"]),
        ({"config": {"x": [1]}}, {"config": {"x": [True]}}, "config", ["[1]", "[true]"]),
    ],
)
async def test_a_misfit_is_told_both_values(autojump_clock, ours, theirs, reason, words):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, finish, **ours)
        misfit = Rank(sim, 1, **theirs)
        error = await misfit.raises(JoinRefused)
        await results([leader, Rank(sim, 1, finish, **ours)])
    assert error.reason is RefusalReason(reason)
    assert all(word in str(error) for word in ["node0:29600", *words]), error
    assert misfit.left_at == ASSEMBLED + HOP
    assert [(event.host, event.reason) for event in leader.saw(Refused)] == [("node1", reason)]


async def test_configs_are_compared_as_json(autojump_clock):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, finish, config={"a": (1, 2), "b": {"x": 1, "y": 2.0}})
        worker = Rank(sim, 1, finish, config={"b": {"y": 2, "x": 1}, "a": [1, 2]})
        await results([leader, worker])
    assert leader.entered_at == ASSEMBLED


async def test_a_second_job_on_the_port_leaves_the_first_unharmed(autojump_clock):
    async with simulate(2) as sim:
        first = start(sim, at(5, finish), name="first")
        await sim.assembled()
        stranger = Rank(sim, 1, host="other", name="second")
        assert (await stranger.raises(JoinRefused)).reason == "name"
        await results(first)
    assert first[0].replica.ending.kind == "finished"


@pytest.mark.parametrize(
    ("fields", "reason", "words"),
    [
        ({"version": 99}, "version", ["version 1", "version 99"]),
        ({"version": 99, "host": {"new": "shape"}}, "version", ["version 99"]),
        ({"rank": 0}, "rank", ["0"]),
        ({"rank": 2}, "rank", ["2"]),
    ],
)
async def test_claims_that_only_another_program_could_make(autojump_clock, fields, reason, words):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, finish)
        wire = await Wire.join(sim, **{"rank": 1, **fields})
        refused = await wire.expect("refused")
        await results([leader, Rank(sim, 1, finish)])
    assert refused["reason"] == reason
    assert all(word in refused["detail"] for word in words)


@pytest.mark.parametrize(
    "junk",
    [b"GET /health HTTP/1.1\r\n\r\n", b"\xff\x00\n", b"{" * 200_000],
    ids=["http", "binary", "endless"],
)
async def test_a_probe_at_the_port_is_dropped_and_not_counted(autojump_clock, junk):
    async with simulate(2) as sim:
        leader = Rank(sim, 0, finish)
        probe = await sim.connect()
        await probe.send_all(junk)
        with trio.fail_after(1), contextlib.suppress(trio.BrokenResourceError):
            assert await probe.receive_some() == b""
        assert leader.entered_at is None
        await results([leader, Rank(sim, 1, finish)])


async def test_a_forwarded_address_needs_bind(autojump_clock):
    async with simulate(2) as sim:
        unbound = Rank(sim, 0, addr="192.0.2.7:29600")
        message = str(await unbound.raises(BindError))
        assert "binding the rendezvous address 192.0.2.7:29600" in message
        assert "`bind`" in message
        assert unbound.left_at == 0
        leader = Rank(sim, 0, finish, addr="192.0.2.7:443", bind=":29600")
        await results([leader, Rank(sim, 1, finish)])


@pytest.mark.parametrize("secret", [None, "shared"])
@pytest.mark.parametrize(
    ("field", "value"),
    [("config", None), ("pid", ...), ("rank", "1"), ("version", "1"), ("silence_timeout", 0)],
)
async def test_a_malformed_join_is_told_which_field(autojump_clock, secret, field, value):
    claim = {"version": 1, "rank": 1, "nnodes": 2, "host": "go", "pid": 7, "silence_timeout": 10}
    claim = {name: it for name, it in (claim | {field: value}).items() if it is not ...}
    async with simulate(2) as sim:
        leader = Rank(sim, 0, secret=secret, timeout=5)
        wire = Wire(await sim.connect())
        if secret:
            await wire.send("hello", version=1, nonce="a" * 32, rank=1)
            text = (
                f"trio-replica 1 dialler 1 {'a' * 32} {(await wire.expect('challenge'))['nonce']}"
            )
            await wire.send("proof", mac=hmac.new(b"shared", text.encode(), "sha256").hexdigest())
        await wire.send("join", **claim)
        refused = await wire.expect("refused")
        assert refused["reason"] == "protocol"
        assert field in refused["detail"]
        assert refused["detail"] in str(await leader.raises(AssemblyTimeout))
