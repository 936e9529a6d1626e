"""Automatic ranks, spares and notices, through the adapters."""

import asyncio
import gc
import queue
import signal
import ssl
import threading
import weakref

import pytest
import trio
import trustme

from tests.commands.launcher.harness import exit_codes
from tests.library.adapters import peers
from tests.library.adapters.peers import in_asyncio, settings
from tests.library.adapters.test_processes import ranks
from tests.library.helpers.loopback import PATIENCE
from trio_replica import (
    Departed,
    LeaderUnreachable,
    Listening,
    NotNeeded,
    StandingBy,
    aio,
    blocking,
)


class Events:
    """An `on_event` that a test can wait on."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def __call__(self, event):
        self._queue.put(event)

    def next(self, kind):
        while not isinstance(event := self._queue.get(timeout=PATIENCE), kind):
            pass
        return event


def full_replica(peer, body=peers.idle):
    """Returns the leader and its events. The worker runs `body`."""
    events, assembled = Events(), threading.Event()

    async def lead(replica):
        assembled.set()
        await trio.sleep_forever()

    leader = peer(lead, rank=0, on_event=events)
    peer(body)
    assert assembled.wait(PATIENCE)
    return leader, events


@in_asyncio
async def test_survivors_keep_their_ranks_and_old_blocks_are_let_go(port):
    async def node(first_wish, second_wish):
        first = settings(port, "auto", 3, preferred_rank=first_wish)
        async with aio.open_replica(**first) as old:
            await old.finish()
        second = first | {"preferred_rank": second_wish, "seat_timeout": PATIENCE}
        async with aio.open_replica(**second, previous=old) as new:
            seats, old = (old.rank, new.rank), weakref.ref(old._replica)
            await new.finish()
        return seats, old, new

    results = await asyncio.gather(node(2, 1), node(1, 2), node(0, 0))
    assert [seats for seats, _, _ in results] == [(2, 2), (1, 1), (0, 0)]
    gc.collect()
    assert [old() for _, old, _ in results] == [None] * 3


def test_a_blocking_node_with_both_contexts_leads_and_then_leads_again(port, peer):
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    replica = None
    for _ in range(2):
        worker = peer(peers.finish, rank="auto", tls=client)
        options = settings(port, "auto", tls=(server, client), previous=replica, seat_timeout=0)
        options["secret"] = False
        with blocking.open_replica(**options) as replica:
            replica.finish()
        assert (replica.rank, worker.outcome(), worker.replica.rank) == (0, None, 1)


def test_previous_must_be_a_replica():
    with (
        pytest.raises(TypeError, match="previous must be the Replica of an earlier block, not 1"),
        blocking.open_replica(previous=1),
    ):
        pass


@in_asyncio
async def test_a_notice_from_asyncio_reaches_the_other_ranks(port, peer):
    leader = peer(rank=0)
    async with aio.open_replica(**settings(port, 1)) as replica:
        replica.give_notice()
    assert leader.outcome().leaving == (1,)


def test_a_notice_from_blocking_code_reaches_the_other_ranks(port, peer):
    leader = peer(rank=0)
    with blocking.open_replica(**settings(port, 1)) as replica:
        replica.give_notice()
    assert leader.outcome().leaving == (1,)


@in_asyncio
async def test_an_asyncio_leader_that_gave_notice_does_not_lead_again(port):
    async with aio.open_replica("") as old:
        old.give_notice()
    with pytest.raises(LeaderUnreachable):
        async with aio.open_replica(**settings(port, "auto") | {"timeout": 0.2}, previous=old):
            pass


def test_a_blocking_leader_that_gave_notice_does_not_lead_again(port):
    with blocking.open_replica("") as old:
        old.give_notice()
    options = settings(port, "auto") | {"timeout": 0.2}
    with pytest.raises(LeaderUnreachable), blocking.open_replica(**options, previous=old):
        pass


@in_asyncio
async def test_a_waiting_spare_can_be_cancelled(port, peer):
    async def wait_for_a_seat():
        def on_event(event):
            if isinstance(event, StandingBy):
                standing_by.set()

        async with aio.open_replica(**settings(port, "auto", on_event=on_event)):
            pytest.fail("a spare entered a live replica")

    leader, events = full_replica(peer)
    standing_by, spare = asyncio.Event(), asyncio.create_task(wait_for_a_seat())
    await standing_by.wait()
    spare.cancel()
    await asyncio.wait([spare])
    assert spare.cancelled()
    assert events.next(Departed).reason == "left"
    assert leader.replica.ending is None


def test_a_blocking_spare_is_not_needed_after_a_shutdown(port, peer):
    def on_event(event):
        assert not isinstance(event, Listening)
        if isinstance(event, StandingBy):
            may_stop.set()

    async def shut_down(replica):
        await trio.to_thread.run_sync(may_stop.wait, PATIENCE)
        replica.shutdown("scaled down")

    may_stop = threading.Event()
    full_replica(peer, shut_down)
    with (
        pytest.raises(NotNeeded, match="scaled down"),
        blocking.open_replica(**settings(port, "auto", on_event=on_event)),
    ):
        pytest.fail("a spare entered a live replica")


LEADER = """
with blocking.open_replica(on_event=print) as replica:
    replica.channel("nothing").receive()
"""
SPARES = [
    "with blocking.open_replica(rank='auto', nnodes=2, on_event=print): pass",
    """
    async def main():
        async with aio.open_replica(rank='auto', nnodes=2, on_event=print): pass
    asyncio.run(main())
    """,
]


@pytest.mark.slow
async def test_ctrl_c_ends_a_waiting_spare_and_nothing_else(lab):
    leader, worker = await ranks(lab, LEADER, LEADER)
    await leader.says("Assembled")
    spares = await ranks(lab, *SPARES)
    for spare in spares:
        await spare.says("StandingBy")
        spare.signal(signal.SIGINT)
        await leader.says(f"Departed.*pid={spare.pid}.*left")
    assert await exit_codes(spares) == [-signal.SIGINT] * 2
    await worker.kill()
    await leader.says("RankLost: rank 1 .* disconnected")
