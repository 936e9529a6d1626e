"""Rule 4, on real sockets: whenever a block is left, no task or socket of it remains."""

import contextlib
import itertools
import sys

import pytest
import trio

from tests.library.helpers.loopback import (
    PATIENCE,
    assert_port_is_free,
    join,
    leaving_nothing_behind,
)
from trio_replica import JoinRefused, RankLost, ReplicaError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts sockets in /proc")


class CancelAtStep(trio.abc.Instrument):
    """Cancels a scope just before the Nth time that any task runs on from a checkpoint."""

    def __init__(self, step):
        self.scope = trio.CancelScope()
        self._remaining = step

    def before_task_step(self, task):
        self._remaining -= 1
        if self._remaining < 0:
            self.scope.cancel()


async def use_everything(replica):
    await replica.barrier()
    async with replica.allow_silence(5):
        await replica.all_gather("x" * 100_000)
    replica.request_stop()
    await replica.stop_requested()
    await replica.finish()


@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "worker"])
async def test_cancelling_at_each_checkpoint_in_turn(port, rank):
    verdicts, stages = set(), set()

    async def peer(still_assembling):
        try:
            with still_assembling:
                async with join(port, 1 - rank) as replica:
                    entered.append(replica)
                    await use_everything(replica)
        except RankLost as lost:
            verdicts.add((lost.rank, lost.reason))

    for step in itertools.count():
        canceller, peer_scope, entered = CancelAtStep(step), trio.CancelScope(), []
        stage = "assembly"
        with leaving_nothing_behind(port), trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(peer, peer_scope)
                trio.lowlevel.add_instrument(canceller)
                with canceller.scope:
                    async with join(port, rank) as replica:
                        stage = "body"
                        await use_everything(replica)
                        stage = "teardown"
                trio.lowlevel.remove_instrument(canceller)
                if rank == 0:
                    assert_port_is_free(port)
                if not entered:
                    peer_scope.cancel()
        if not canceller.scope.cancel_called:
            break
        assert canceller.scope.cancelled_caught or stage == "teardown"
        stages.add(stage)
    assert stages == {"assembly", "body", "teardown"}
    # A worker that is cancelled with its claim on the way may have no link left to say so.
    assert {(rank, "cancelled")} <= verdicts <= {(rank, "cancelled"), (rank, "disconnected")}


async def test_ranks_that_re_enter_the_instant_a_replica_fails_form_every_time(port):
    rounds, ids = 200, [[], [], []]

    async def launcher(rank):
        for attempt in range(rounds):
            with contextlib.suppress(RankLost, OSError):
                async with join(port, rank, 3, attempt=attempt) as replica:
                    assert replica.attempt == attempt
                    ids[rank].append(replica.id)
                    if rank == attempt % 3:
                        raise OSError
                    await trio.sleep_forever()

    with leaving_nothing_behind(port):
        async with trio.open_nursery() as nursery:
            for rank in range(3):
                nursery.start_soon(launcher, rank)
    assert ids[0] == ids[1] == ids[2]
    assert len(set(ids[0])) == rounds


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_failed_assembly_leaves_nothing(port, rank):
    with leaving_nothing_behind(port), pytest.raises(ReplicaError, match=r"deadline|refused"):
        async with join(port, rank, timeout=0.02):
            pass


async def test_refused_and_idle_connections_are_closed_with_the_block(port):
    async def lead():
        async with join(port, 0):
            pass

    with leaving_nothing_behind(port):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lead)
            with pytest.raises(JoinRefused):
                async with join(port, 1, name="other"):
                    pass
            async with await trio.open_tcp_stream("127.0.0.1", port) as idler:
                async with join(port, 1):
                    pass
                assert await idler.receive_some() == b""
