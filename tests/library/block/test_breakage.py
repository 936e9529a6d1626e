"""Whatever breaks around the rules, be it logging or a socket call, no rank is left hanging."""

import logging

import pytest
import trio

from tests.library.helpers.story import HOP, Rank, at, finish, results, seeded, simulate, start
from trio_replica import JoinRefused, open_replica
from trio_replica._core.leader import Leader
from trio_replica._net.transport import Transport

pytestmark = seeded


class Bug(Exception):
    pass


async def refuse_a_stranger_and_finish():
    async with simulate(2) as sim:
        ranks = start(sim, at(5, finish))
        await sim.assembled()
        await Rank(sim, 1, host="other", name="another job").raises(JoinRefused)
        await results(ranks)
    assert all(rank.ran_to_its_end for rank in ranks)


async def test_a_record_factory_may_use_our_names(autojump_clock, caplog):
    def factory(*args, **kwargs):
        record = usual(*args, **kwargs)
        record.rank = "theirs"
        return record

    caplog.set_level(logging.DEBUG, "trio_replica")
    usual = logging.getLogRecordFactory()
    logging.setLogRecordFactory(factory)
    try:
        await refuse_a_stranger_and_finish()
    finally:
        logging.setLogRecordFactory(usual)
    [record] = [record for record in caplog.records if getattr(record, "event", "") == "refused"]
    assert (record.rank, record.reason) == ("theirs", "name")


async def test_a_log_filter_may_raise(autojump_clock, caplog, monkeypatch):
    def broken(record):
        attempts.append(record)
        raise Bug

    attempts = []
    caplog.set_level(logging.DEBUG, "trio_replica")
    monkeypatch.setattr(logging.getLogger("trio_replica"), "filters", [broken])
    await refuse_a_stranger_and_finish()
    assert attempts


async def test_the_verdict_goes_out_although_an_effect_before_it_raised(
    autojump_clock, monkeypatch
):
    def send(transport, line):
        if b'"end"' in line and not failed:
            failed.append(transport.connection.peer_host)
            raise Bug
        real_send(transport, line)

    failed, real_send = [], Transport.send
    monkeypatch.setattr(Transport, "send", send)
    async with simulate(5) as sim:
        ranks = []
        for rank in range(5):  # So the victim is the first to be told.
            ranks.append(Rank(sim, rank))
            await trio.sleep(0.125)
        leader, victim, *witnesses = ranks
        victim.node.crash()
        await leader.raises(Bug)
        for witness in witnesses:
            await witness.loses(1, "disconnected")
    assert {witness.left_at for witness in witnesses} == {0.625 + 2 * HOP}


@pytest.mark.parametrize("method", ["tick", "received"])
async def test_a_task_that_breaks_ends_the_replica_with_its_exception(
    autojump_clock, monkeypatch, method
):
    def broken(*args):
        raise Bug

    async with simulate(2) as sim:
        leader, worker = start(sim)
        await trio.sleep(2)
        monkeypatch.setattr(Leader, method, broken)
        await leader.raises(Bug)
        assert (await worker.loses(0, "raised")).detail == "Bug"
    assert leader.left_at < 3


def test_a_handle_kept_past_the_event_loop_is_harmless():
    async def main():
        async with open_replica("") as replica:
            return replica

    replica = trio.run(main)
    replica.request_stop()
    replica.shutdown()
    replica.fail("too late")
    assert replica.ending.kind == "finished"
